import pytest

pytest.register_assert_rewrite("support.trace_processor")
