"""List the operators that the installed ONNX Runtime registers beyond the standard's, and that have no row in ops/.

Run it after upgrading the runtime. It exits with 1 if there are any.
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
from onnxruntime.capi._pybind_state import get_all_operator_schema

from onnxinit.ops.table import OPERATORS


def without_a_row(rows=OPERATORS):
    for domain, name in sorted({(schema.domain, schema.name) for schema in get_all_operator_schema()}):
        if (domain, name) not in rows and not onnx.defs.has(name, domain):
            yield f"{domain}.{name}".lstrip(".")


if __name__ == "__main__":
    missing = list(without_a_row())
    print("\n".join(missing) or "Every operator has a row.")
    sys.exit(bool(missing))
