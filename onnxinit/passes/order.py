"""The order of the passes. One that needs an option is imported only then, since most runs have none of them."""

from onnxinit.options import Options
from onnxinit.passes.data_files import restore_data_file_names
from onnxinit.passes.job import Pass
from onnxinit.passes.marks import remove_marks
from onnxinit.passes.placeholders import adopt_fills, adopt_parameter_inputs
from onnxinit.passes.rotary import rebuild_rotary_caches
from onnxinit.passes.split import split_shared_tensors

# First, whatever a weightless file has in place of a tensor becomes one.
COMPLETING: tuple[Pass, ...] = (adopt_fills, rebuild_rotary_caches, adopt_parameter_inputs, restore_data_file_names)


def edits(options: Options) -> list[Pass]:
    """Then come the edits that were asked for. Whatever changes a tensor needs it split from others first."""
    passes: list[Pass] = []
    if options.retraining.classes is not None:
        from onnxinit.passes.resize_head import resize_head

        passes += [split_shared_tensors, resize_head]
    if options.retraining.batchnorm:
        from onnxinit.passes.batchnorm import restore_batchnorms

        passes += [split_shared_tensors, restore_batchnorms]
    if options.slopes.prelu:
        from onnxinit.passes.prelu import swap_relus

        passes.append(swap_relus)
    passes.append(split_shared_tensors)
    return passes


def cleaning(options: Options) -> list[Pass]:
    """Last, names and metadata go. The verdicts rest on those, so these passes must leave the index as it is."""
    from onnxinit.passes.scrub import scrub_metadata

    passes: list[Pass] = [remove_marks]
    if options.file.anonymize:
        from onnxinit.passes.anonymize import anonymize

        passes.append(anonymize)
    passes.append(scrub_metadata)
    return passes
