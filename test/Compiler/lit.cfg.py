import os
import shutil
from pathlib import Path

import lit.formats

config = globals()["config"]
config.name = "AutoChunk"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.excludes = ["Inputs"]
config.environment["PATH"] = os.pathsep.join([*config.tool_folders, os.environ["PATH"]])
config.substitutions.append(("%examples", str(config.project / "examples")))
config.substitutions.append(("%build", str(Path(config.tool_folders[0]).parent)))
config.environment["AUTOCHUNK_CACHE_DIR"] = str(Path(config.test_exec_root, "cache"))
if shutil.which("nvcc"):
    config.available_features.add("nvcc")
