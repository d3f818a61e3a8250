"""The options that apply to every model that is given by name."""

from dataclasses import dataclass

from sfda_lightning.choices import Crop, check_choice

MIN_IMAGE_SIZE = 16
MAX_IMAGE_SIZE = 2048


@dataclass(frozen=True)
class ModelOptions:
    """Keywords of ``load_backbone``, and of ``FineTuner``. None selects the default."""

    image_size: int | None = None
    crop: Crop | None = None

    def __post_init__(self) -> None:
        check_choice("crop", "none" if self.crop is None else self.crop, Crop)
        if self.image_size is not None and not MIN_IMAGE_SIZE <= self.image_size <= MAX_IMAGE_SIZE:
            raise ValueError(
                f"`image_size` must be from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE}, "
                f"got {self.image_size}."
            )

    def to_cli_arguments(self) -> list[str]:
        """Return the options that are set, as command-line arguments."""
        arguments = []
        for name, value in vars(self).items():
            if value is not None:
                arguments += [f"--{name.replace('_', '-')}", str(value)]
        return arguments
