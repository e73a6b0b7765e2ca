import onnx
import pytest

from qrun.cli import main


@pytest.mark.parametrize(
    "command", [["profile", "--html"], ["profile", "--trace"], ["run", "--random", "--save"]]
)
def test_no_result_replaces_a_models_external_data(command, tmp_path, capsys):
    model = tmp_path / "model.onnx"
    data = tmp_path / "weights.bin"
    options = {"save_as_external_data": True, "location": data.name, "size_threshold": 0}
    onnx.save(onnx.load("samples/cnn/model.onnx"), model, **options)
    before = data.read_bytes()
    assert main([command[0], str(model), *command[1:], str(data)]) == 2
    assert "overwrite" in capsys.readouterr().err
    assert data.read_bytes() == before
