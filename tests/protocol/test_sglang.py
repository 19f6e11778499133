import pytest

from dumpd.protocol.filter_operators import Prefix
from dumpd.protocol.filters import Filter


@pytest.mark.parametrize(
    ("name", "kind", "module", "in_sglang"),
    [
        ("mlp.input.x", "input", "mlp", "non_intrusive__mlp.inputs.x"),
        ("attention.output.input.0", "input", "attention.output", "non_intrusive__attention.output.inputs.0"),
        ("input.forward_batch.seq_lens", "input", "", "seq_lens"),
        ("mlp.output.grad", "grad", "mlp", "non_intrusive__mlp.output"),
        ("mlp.output_bias.grad", "grad", "mlp", "param__mlp.output_bias"),
        ("h.grad", "grad", None, "h"),
    ],
)
def test_a_tensor_is_selected_by_sglangs_name_alone(name, kind, module, in_sglang):
    tags = {"name": name, "kind": kind, "module": module}
    assert Filter(f"""sglang("name == '{in_sglang}'")""").evaluate(tags) is True
    assert Filter(f"""sglang("name != '{in_sglang}'")""").evaluate(tags) is False


def test_modules_that_cannot_match_are_ruled_out_ahead_of_time():
    wanted = Filter("""sglang("name.startswith('non_intrusive__a.inputs')")""")
    decisions = [wanted.evaluate({"name": Prefix(f"{path}.input"), "kind": "input", "module": path}) for path in "ab"]
    assert decisions == [None, False]
