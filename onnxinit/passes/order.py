"""The order of the passes."""

from onnxinit.options import Options
from onnxinit.passes.anonymize import anonymize
from onnxinit.passes.batchnorm import restore_batchnorms
from onnxinit.passes.data_files import restore_data_file_names
from onnxinit.passes.job import Pass
from onnxinit.passes.placeholders import adopt_fills, adopt_parameter_inputs
from onnxinit.passes.prelu import swap_relus
from onnxinit.passes.resize_head import resize_head
from onnxinit.passes.rotary import rebuild_rotary_caches
from onnxinit.passes.scrub import scrub_metadata
from onnxinit.passes.split import split_shared_tensors
from onnxinit.passes.strip import remove_marks

# First, whatever a weightless file has in place of a tensor becomes one.
COMPLETING: tuple[Pass, ...] = (adopt_fills, rebuild_rotary_caches, adopt_parameter_inputs, restore_data_file_names)


def edits(options: Options) -> list[Pass]:
    """Then come the edits that were asked for. Whatever changes a tensor needs it split from others first."""
    passes: list[Pass] = []
    if options.retraining.classes is not None:
        passes += [split_shared_tensors, resize_head]
    if options.retraining.batchnorm:
        passes += [split_shared_tensors, restore_batchnorms]
    if options.slopes.prelu:
        passes.append(swap_relus)
    passes.append(split_shared_tensors)
    return passes


# Last, names and metadata go. The verdicts rest on those, so these passes must leave the index as it is.
CLEANING: tuple[Pass, ...] = (remove_marks, anonymize, scrub_metadata)
