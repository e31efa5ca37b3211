"""What an ONNX file's neighbours say about its answers: layers, normalising, padding, positions and the task."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support import hub_folders
from tests.support.hub_folders import CLS, HEAD, SEP, VECTORS, hidden_states, ids_of, image_file, write
from tests.support.models import save
from tests.support.server import InProcess

TEXTS = ["The cat sat", "dog", "dog ran away the dog", "cat ran"]
MEANS = np.array([hidden_states(text).mean(0) for text in TEXTS])
INPUTS = "int64[n, t] input_ids, int64[n, t] attention_mask"
WEIGHTS = {"vectors": VECTORS, "last": np.int64([-1]), "middle": np.int64([1]), "head": HEAD}
MEAN = """token_embeddings = Gather(vectors, input_ids)
    floats = Cast<to = 1>(attention_mask)  mask = Unsqueeze(floats, last)  masked = Mul(token_embeddings, mask)
    total = ReduceSum<keepdims = 0>(masked, middle)  count = ReduceSum<keepdims = 0>(mask, middle)
    mean = Div(total, count)"""


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


@pytest.fixture
def answer(tmp_path, import_model):
    def import_and_ask(source, *flags, inputs=None):
        done = import_model(source, tmp_path / "models", *flags)
        assert done.exit_code == 0, done.output
        with InProcess(models=tmp_path / "models") as server:
            assert [row["reason"] for row in server.client.list_models() if row["reason"]] == []
            return server.client.infer(source.name, inputs or {"text": TEXTS})

    return import_and_ask


@pytest.fixture
def refusal(tmp_path, import_model):
    def import_in_vain(source, *flags):
        done = import_model(source, tmp_path / "models", *flags)
        assert (done.exit_code, [*tmp_path.glob("models/*")]) == (1, []), done.output
        return done.output

    return import_in_vain


@pytest.mark.parametrize(
    ("kinds", "flags", "is_unit"),
    [
        (["Normalize"], [], True),
        (["Normalize"], ["--no-normalize"], False),
        ([], [], False),
        ([], ["--pooling", "mean"], False),
        ([], ["--normalize"], True),
        (None, ["--pooling", "mean"], True),
        (None, ["--pooling", "mean", "--no-normalize"], False),
    ],
)
def test_vectors_are_normalised_only_if_the_model_or_a_flag_says_so(tmp_path, answer, kinds, flags, is_unit):
    source = hub_folders.encoder(tmp_path / "net", pooling=None if kinds is None else "mean_tokens")
    if kinds is not None:
        hub_folders.modules(source, "Transformer", "Pooling", *kinds)
    np.testing.assert_allclose(answer(source, *flags)["embedding"], unit(MEANS) if is_unit else MEANS, atol=1e-6)


@pytest.mark.parametrize("flags", [[], ["--pooling", "mean"]])
def test_dense_layers_are_applied(tmp_path, answer, flags):
    source = hub_folders.encoder(tmp_path / "net")
    hub_folders.modules(source, "Transformer", "Pooling", "Dense", "Dense", "Normalize")
    write(source, "2_Dense/config.json", {"bias": True, "activation_function": "torch.nn.modules.activation.Tanh"})
    write(source, "3_Dense/config.json", {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"})
    save_file({"linear.weight": HEAD.T.copy(), "linear.bias": HEAD[0]}, source / "2_Dense/model.safetensors")
    save_file({"linear.weight": HEAD[:3].astype(np.float16)}, source / "3_Dense/model.safetensors")
    expected = np.tanh(MEANS @ HEAD + HEAD[0]) @ HEAD[:3].astype(np.float16).T
    np.testing.assert_allclose(answer(source, *flags)["embedding"], unit(expected), atol=1e-5)


def optimum_export(folder):
    source = hub_folders.encoder(folder, pooling=None)
    outputs = "float[n, t, 8] token_embeddings, float[n, 7] sentence_embedding"
    graph = f"g ({INPUTS}) => ({outputs}) {{ {MEAN} sentence_embedding = MatMul(mean, head) }}"
    save(source / "onnx/model.onnx", graph, WEIGHTS)
    return source


def test_a_graphs_own_sentence_embedding_is_used(tmp_path, answer, refusal):
    source = optimum_export(tmp_path / "net")
    assert "pools by itself" in refusal(source, "--pooling", "cls")
    np.testing.assert_allclose(answer(source, "--pooling", "mean")["embedding"], MEANS @ HEAD, atol=1e-5)


def last_token_classifier(folder, **config):
    """Like GPT-2, it finds a text's last token by the padding's id, which is 9 here."""
    source = hub_folders.text_classifier(folder, list("abcdefg"), **config)
    graph = f"""g ({INPUTS}) => (float[n, 7] logits) {{
        is_pad = Equal(input_ids, pad)  is_real = Not(is_pad)  real = Cast<to = 7>(is_real)
        count = ReduceSum(real, middle)  at = Sub(count, two)  id = GatherElements<axis = 1>(input_ids, at)
        flat = Squeeze(id, middle)  vector = Gather(vectors, flat)  logits = MatMul(vector, head) }}"""
    save(source / "model.onnx", graph, WEIGHTS | {"pad": np.int64(9), "two": np.int64(2)})
    return source


def test_padding_has_the_id_of_the_models_own_configuration(tmp_path, answer):
    texts = ["the cat", "the dog sat", "dog", "the cat ran"]
    got = answer(last_token_classifier(tmp_path / "net", pad_token_id=9), inputs={"text": texts})
    best = np.argmax([VECTORS[ids_of(text)[-1]] @ HEAD for text in texts], axis=1)
    assert got["labels"][:, 0].tolist() == [b"abcdefg"[at : at + 1] for at in best]


def test_a_model_whose_answers_depend_on_their_batch_is_refused(tmp_path, refusal):
    assert "in a batch differ from its lone ones" in refusal(last_token_classifier(tmp_path / "net"))


@pytest.mark.parametrize("labels", [["LABEL_0"], ["low", "high"]])
def test_a_regression_gives_its_raw_values(tmp_path, answer, refusal, labels):
    source = hub_folders.text_classifier(tmp_path / "net", labels, problem_type="regression")
    assert "--task regress-text" in refusal(source, "--task", "classify-text")
    expected = [hidden_states(text).sum(0) @ HEAD[:, : len(labels)] / 9 for text in TEXTS]
    np.testing.assert_allclose(answer(source)["values"], expected, atol=1e-5)


def positions_model(folder, model_type):
    source = hub_folders.encoder(folder)
    graph = f"""g ({INPUTS}, int64[n, t] position_ids) => (float[n, t, 1] last_hidden_state) {{
        floats = Cast<to = 1>(position_ids)  last_hidden_state = Unsqueeze(floats, last) }}"""
    save(source / "onnx/model.onnx", graph, {"last": np.int64([-1])})
    write(source, "config.json", {"model_type": model_type, "pad_token_id": 1})
    return source


@pytest.mark.parametrize(("model_type", "first"), [("bert", 0), ("roberta", 2)])
def test_positions_start_where_the_architecture_has_them(tmp_path, answer, refusal, model_type, first):
    assert "position_ids" in refusal(positions_model(tmp_path / "other", "novel"))
    got = answer(positions_model(tmp_path / "net", model_type), "--no-normalize")["embedding"]
    lengths = [len([CLS, *ids_of(text), SEP]) for text in TEXTS]
    np.testing.assert_allclose(got[:, 0], [np.arange(first, first + length).mean() for length in lengths])


@pytest.mark.parametrize(
    ("flags", "expected"), [([], [1, 0, 0.2]), (["--pooling", "mean"], unit(np.array([1, 0, 0.2])))]
)
def test_embedding_an_image(tmp_path, answer, flags, expected):
    source = hub_folders.image_classifier(tmp_path / "net", size=8, do_normalize=False)
    graph = """g (float[n, 3, 8, 8] pixel_values) => (float[n, 64, 3] last_hidden_state, float[n, 3] pooler_output) {
        flat = Reshape(pixel_values, shape)  last_hidden_state = Transpose<perm = [0, 2, 1]>(flat)
        pooler_output = ReduceMean<keepdims = 0>(last_hidden_state, middle) }"""
    save(source / "model.onnx", graph, {"shape": np.int64([0, 3, 64]), "middle": np.int64([1])})
    write(source, "config.json", {"architectures": ["ViTModel"], "model_type": "vit"})
    picture = image_file(np.full((5, 9, 3), [255, 0, 51], np.uint8))
    np.testing.assert_allclose(
        answer(source, *flags, inputs={"image": [picture] * 2})["embedding"], [expected] * 2, atol=1e-6
    )
