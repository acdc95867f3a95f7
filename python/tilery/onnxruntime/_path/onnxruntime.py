"""Found in place of ONNX Runtime by the children of a process that called `install()`."""

import sys

import tilery.onnxruntime

del sys.modules[__name__]
tilery.onnxruntime.install()
