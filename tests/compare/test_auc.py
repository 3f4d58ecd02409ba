import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import shapeform as sf
from shapeform.compare.metrics import compute_auc


def test_auc_matches_scikit_learn(frame):
    truth = (frame.h == "yes").to_numpy(float)
    expected = roc_auc_score(truth, frame.k, sample_weight=frame.w)
    assert compute_auc(truth, frame.k.to_numpy(), frame.w.to_numpy()) == pytest.approx(expected)


@pytest.mark.usefixtures("skip_rendering")
def test_higher_is_better_and_baselines_keep_directions(frame, tmp_path):
    data = frame.assign(late=frame.y > 7.3)
    trees = {"baseline": "decision_tree", "formula": "late ~ b + lin(a, increasing)"}
    models = {"noise": "late ~ c", "signal": "late ~ a + b", "trees": trees}
    config = {"metric": "auc", "loss": "binomial", "resampling": {"repeats": 3}, "models": models}
    study = sf.compare(config, data, jobs=1)
    summary = study.summary()
    assert list(summary.index) == ["signal", "trees", "noise"]
    assert summary.best["noise"] == 0
    assert (summary.worst <= summary["mean"]).all()
    assert (study.differences().difference < 0).all()
    study.report(tmp_path)
    assert "higher is better" in (tmp_path / "report.html").read_text("utf-8")
    for b in (-1, 0, 1):
        predictions = study.refit("trees", 0).predict({"a": np.linspace(1, 5, 200), "b": [b] * 200})
        assert predictions.is_monotonic_increasing
    trees["baseline"] = "mlp"
    with pytest.raises(sf.ConfigError, match="no monotone constraints"):
        sf.compare(config, data, jobs=1)
