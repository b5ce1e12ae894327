"""CNN inference. It needs the `vision` extra.

with Classifier("microsoft/resnet-50") as classifier:
    label, score, index = classifier.classify("cat.jpg")[0]
"""

from corewise._cnn.classifier import Classifier, Result
from corewise._cnn.model import Prediction

__all__ = ["Classifier", "Prediction", "Result"]
