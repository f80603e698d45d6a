"""A study's heads are fitted again when the model changes, and only then."""

import toys

from epsball import api

MODEL = """
import toys

class Shifted(toys.Wrapped):
    shift = {shift}

    def forward(self, images):
        return self.model(images + self.shift)

def build():
    return Shifted(toys.mixer())
"""
STUDY = '[[heads]]\nname = "h"\nmodel = "net.py:build"\ndata = "data.npz"\nto = "outputs"\n'


def test_a_change_outside_the_weights_fits_the_heads_again(cli, tmp_path, monkeypatch):
    fit, calls = api.fit_heads, []
    monkeypatch.setattr(api, "fit_heads", lambda **options: calls.append(1) or fit(**options))
    toys.save_arrays(tmp_path / "data.npz", toys.pictures(12), None)
    (tmp_path / "study.toml").write_text(STUDY)
    for shift, fitted in (("0", 1), ("0", 1), ("0.25", 2)):
        (tmp_path / "net.py").write_text(MODEL.format(shift=shift))
        assert cli("run", tmp_path / "study.toml", "--out", tmp_path / "out")[0] == 0
        assert len(calls) == fitted
