"""Format versions of stored files."""

RECORD_VERSION = 3  # of the run records, and of the callbacks' state in checkpoints


def check_format_version(
    version: object, source: object, max_version: int = RECORD_VERSION
) -> None:
    """Raise unless ``version`` is readable. ``source`` names the file or state in the message."""
    if version not in range(1, max_version + 1):
        raise ValueError(
            f"{source} has format version {version!r}, and this release reads versions 1 to "
            f"{max_version}. Upgrade sfda-lightning."
        )
