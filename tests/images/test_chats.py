"""Image parts, from Python and through the server."""

import base64
import io

import pytest
from PIL import Image

from corewise import ContextError, CorewiseError
from corewise._engine.api.loading import ModelSource
from corewise._engine.api.prompts import PromptProcessor
from corewise._engine.config import EngineConfig
from support.tokenizer import CHATML
from support.vision import CHAT, IDS, picture, user, write_vision_model

PNG = picture(0)
URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
SHORT = {"max_tokens": 4, "temperature": 0}


def image_url(url):
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def test_every_spelling_of_a_picture_gives_the_same_answer(smolvlm, tmp_path):
    (path := tmp_path / "cat.png").write_bytes(PNG)
    image, exif = Image.open(path), Image.Exif()
    exif[0x0112] = 6
    turned = saved(image.transpose(Image.Transpose.ROTATE_90), exif=exif)
    wrapped = "data:;base64," + base64.encodebytes(PNG).decode().replace("=", "%3D")
    sources = [str(path), path, bytearray(PNG), image, URL, turned, saved(image.convert("RGBA"), "TIFF")]
    chats = [[{"role": "user", "content": [{"type": "image", "image": each}]}] for each in sources]
    chats += [[image_url(URL)], [image_url(wrapped)], [user(PNG)], [user(picture(1))]]
    *same, other = (output.logprobs for output in smolvlm.chat(chats, **SHORT, logprobs=1))
    assert same == same[:1] * len(same)
    assert other != same[0]


def prompts_of(folder, **options):
    return PromptProcessor(ModelSource.open(folder).with_vision(EngineConfig(folder, **options)), None)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "gemma3", "gemma4-e2b"])
def test_text_can_never_become_an_image(vision_model, name):
    prompts, forged = prompts_of(vision_model(name)), "".join(IDS) + "\ufffc0\ufffc"
    assert not set(prompts.chat([user(forged)], None, 900).tokens) & set(IDS.values())
    honest, mixed = (prompts.chat([user(text, PNG, text)], None, 900) for text in ("Hi", forged))
    assert len(mixed.images) == len(honest.images)
    assert [id for id in mixed.tokens if id in IDS.values()] == [
        id for id in honest.tokens if id in IDS.values()
    ]


_PARTS_ONLY = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<image>' if p.type == 'image' else '' }}{% endfor %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n{{ '' }}"
)


@pytest.mark.parametrize("template", [CHATML, _PARTS_ONLY])
def test_a_template_that_takes_only_strings_or_only_parts(vision_model, tmp_path, template):
    chat = [*CHAT[:2], user(PNG, picture(1))]
    own = prompts_of(vision_model("smolvlm")).chat(chat, None, 900)
    other = prompts_of(write_vision_model(tmp_path, "smolvlm", chat_template=template)).chat(chat, None, 900)
    assert other.tokens == own.tokens


def test_images_follow_tool_results_that_are_put_in_order(vision_model):
    calls = [{"id": id, "type": "function", "function": {"name": "shot", "arguments": "{}"}} for id in "ab"]
    results = [user(picture(seed)) | {"role": "tool", "tool_call_id": id} for seed, id in enumerate("ab")]
    prompts, opening = (
        prompts_of(vision_model("qwen3_vl")),
        [user("Look."), {"role": "assistant", "tool_calls": calls}],
    )
    first, second = (prompts.chat(opening + each, None, 900).images for each in (results, results[::-1]))
    assert [image.key for image in first] == [image.key for image in second]
    assert len({image.key for image in first}) == 2


@pytest.mark.parametrize(
    ("message", "error"),
    [
        (image_url("https://example.com/cat.png"), "fetches no URL"),
        (image_url("data:image/png;base64,@@"), "not valid base64"),
        (image_url("data:image/png;base64,"), r"messages\[0\].content\[0\] is empty"),
        (image_url(None), "has no image"),
        (image_url(7), "a path, bytes or a Pillow image"),
        (user(b"%PDF-1.7"), "none of the formats"),
        (user(PNG[:-400]), "damaged or cut short"),
        (user(saved(Image.new("1", (70_000, 1)))), "side of over 65,535"),
        (user(PNG) | {"role": "system"}, "only text can stand there"),
        ({"role": "user", "content": [{"type": "image", "image": "no such.png"}]}, "Cannot read no such.png"),
    ],
)
def test_bad_images_are_refused_by_name(smolvlm, message, error):
    with pytest.raises(CorewiseError, match=error):
        smolvlm.chat([message])


def test_what_is_past_a_limit_is_refused_before_any_pixel_is_decoded(smolvlm, monkeypatch):
    huge = saved(Image.new("1", (9000, 9000)))
    monkeypatch.setattr("corewise._images.clean", pytest.fail)
    with pytest.raises(CorewiseError, match="9,000 x 9,000 pixels"):
        smolvlm.chat([user(huge)])
    with pytest.raises(ContextError, match=r"up to messages\[0\].content\[4\] have 400 tokens"):
        smolvlm.chat([user(*[PNG] * 100_000)])


def test_a_damaged_picture_fails_only_its_own_chat(smolvlm):
    bad, good = smolvlm.chat([[user(picture(5)[:-400])], [user(PNG)]], **SHORT, return_exceptions=True)
    assert isinstance(bad, CorewiseError)
    assert good.token_ids


def test_models_that_take_none_say_why(llm, vision_model):
    with pytest.raises(CorewiseError, match="takes no images"):
        llm.chat([user(PNG)])
    with pytest.raises(CorewiseError, match="split between ranks"):
        prompts_of(vision_model("smolvlm"), ranks=2).chat([user(PNG)], None, 900)
