import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("COLUMNS", None)  # Summaries would fit it.

import pytest

pytest.register_assert_rewrite("helpers")
