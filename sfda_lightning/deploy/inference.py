"""Run a fine-tuned model over a dataset, through the shared batch runner."""

from functools import partial

from lightning.fabric import Fabric
from rich.console import Console

from sfda_lightning.data import LabeledDataset
from sfda_lightning.data.decoding import DecodingReport
from sfda_lightning.extraction.forward import ForwardPass, Outputs
from sfda_lightning.extraction.progress import create_progress_bar
from sfda_lightning.extraction.request import FEATURES
from sfda_lightning.extraction.runner import InferenceResult, run_inference
from sfda_lightning.extraction.sample_decoder import SampleDecoder
from sfda_lightning.finetune import FineTuner


def predict_dataset(
    module: FineTuner,
    dataset: LabeledDataset,
    accelerator: str,
    show_progress: bool,
    compute_digests: bool = False,
    keep_probabilities: bool = False,
) -> tuple[InferenceResult, DecodingReport]:
    """Return the ``"predictions"`` of the readable samples, and the decoding report.

    For classification they are class indices, with their ``"confidences"``.
    ``keep_probabilities`` adds the (N, K) ``"probabilities"``.
    """
    forward = ForwardPass(module.backbone, Fabric(accelerator=accelerator, devices=1).device)
    decoder = SampleDecoder(dataset, module.preprocessing, compute_digests)
    description = f"Predicting {len(dataset):,} {dataset.modality.plural_noun}"
    with create_progress_bar(show_progress and Console(stderr=True).is_terminal) as progress:
        task = progress.add_task(description, total=len(dataset))
        result = run_inference(
            forward,
            decoder,
            range(len(dataset)),
            advance=partial(progress.advance, task),
            postprocess=partial(_predict_from_features, module, keep_probabilities),
        )
    return result, decoder.report


def _predict_from_features(
    module: FineTuner, keep_probabilities: bool, outputs: Outputs
) -> Outputs:
    logits = module.objective(module.head(outputs[FEATURES]))
    values = module.objective.apply_output_activation(logits)
    result = {"probabilities": values} if keep_probabilities else {}
    if module.task != "classification":
        return result | {"predictions": values}
    return result | {"predictions": values.argmax(1), "confidences": values.amax(1)}
