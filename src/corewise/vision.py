"""CNN inference. It needs the `vision` extra.

with Classifier("microsoft/resnet-50") as classifier:
    label, score, index = classifier.classify("cat.jpg")[0]
"""

from corewise._vision.classifier import Classifier
from corewise._vision.model import Prediction
from corewise._vision.pipeline import Result

__all__ = ["Classifier", "Prediction", "Result"]
