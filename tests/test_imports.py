import subprocess
import sys

import numpy as np
from PIL import Image

SLOW_MODULES = {"matplotlib", "numpyro", "scipy.optimize", "scipy.stats", "tensorboardX"}


def list_imported_modules(code):
    command = [sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"]
    return set(subprocess.check_output(command, text=True).split())


def test_training_defers_slow_imports():
    assert not SLOW_MODULES & list_imported_modules("import sevjax.main, sevjax.training.run")


def test_predict_imports_no_training_or_plotting_modules(bayesian_run, tmp_path):
    Image.fromarray(np.eye(16, dtype=np.uint8) * 255).save(tmp_path / "image.png")
    arguments = ["predict", str(bayesian_run), f"{tmp_path}/image.png", f"--out={tmp_path}/out.csv"]
    loaded = list_imported_modules(f"import sevjax.cli; assert not sevjax.cli.main({arguments})")
    assert not (SLOW_MODULES | {"grain", "optax", "orbax"}) & loaded
