"""The text that conversion measures a model on."""

from datetime import datetime

from corewise._convert.calibration import calibration_sequences
from corewise._text import ChatTemplate, Tokenizer
from support.models import write_model


def test_a_template_that_writes_the_date_always_gets_the_same_one(tmp_path):
    source = "{{ strftime_now('%d.%m.%Y') }}{% for message in messages %}{{ message.content }}{% endfor %}"
    folder = write_model(tmp_path, chat_template=source)
    tokenizer = Tokenizer.load(folder)
    sequences = calibration_sequences(tokenizer, ChatTemplate.load(folder), 64)
    text = " ".join(map(tokenizer.decode, sequences))
    assert "15.01.2025" in text
    assert datetime.now().strftime("%d.%m.%Y") not in text
