"""The rest of the library, given objects on the device."""

import pytest
import torch

import savegame
from tests.gpu.support import descend, mlp, noise


def test_onnx_export(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    net, batch = mlp().eval(), noise(5, 32)
    path = savegame.export_onnx(net, noise(2, 32), tmp_path / "net.onnx", input_names=["obs"])
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    (output,) = session.run(None, {"obs": batch.cpu().numpy()})
    torch.testing.assert_close(torch.from_numpy(output), net(batch).detach().cpu(), atol=1e-4, rtol=1e-4)


def test_check_resume():
    def build():
        net = mlp()
        return {"net": net, "optimizer": torch.optim.Adam(net.parameters())}

    assert savegame.check_resume(build, lambda state: descend(state["optimizer"], state["net"](noise(8, 32))))
