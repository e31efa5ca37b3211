"""The rules of an export, on tiny models with random weights: make test-export"""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from opserve._models.signature import Port
from opserve._repository.importer.image_processors import PROCESSORS, known_preparation
from opserve._repository.importer.recipes import Recipe
from tests.real_models.comparing import FILES, PICTURES, TEXTS, assert_close, assert_same_classes
from tests.support import hub_folders, models
from tests.support.server import InProcess

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TEXT_SIZES = SIZES | {"vocab_size": 10, "max_position_embeddings": 34, "pad_token_id": 1, "initializer_range": 0.5}
IMAGE_SIZES = SIZES | {"image_size": 16, "patch_size": 8}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def saved(folder, model, **special):
    tokens = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]"} | special
    hf.PreTrainedTokenizerFast(tokenizer_object=hub_folders.word_tokenizer(), **tokens).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def embedder(folder, *layers, **options):
    encoder = modules.Transformer(
        str(saved(folder / "bert", hf.BertModel(hf.BertConfig(**TEXT_SIZES)))), max_seq_length=20
    )
    model = SentenceTransformer(modules=[encoder, *layers], device="cpu", **options)
    model.save(str(folder / "net"), create_model_card=False)
    return model, folder / "net"


def test_every_module_and_prompt_is_applied(tmp_path, serve):
    pooling = modules.Pooling(8, ("max", "mean"), include_prompt=False)
    options = {"prompts": {"query": "the dog ", "sort": "away "}, "default_prompt_name": "sort", "truncate_dim": 5}
    library, source = embedder(tmp_path, pooling, modules.Dense(16, 6), modules.LayerNorm(6), **options)
    with serve(source) as server:
        assert_close(server.client.embed("m", TEXTS), library.encode(TEXTS))
        assert_close(server.client.embed("m", TEXTS, input_type="query"), library.encode_query(TEXTS))
        assert_close(server.client.embed("m", TEXTS, input_type="document"), library.encode_document(TEXTS))


def test_flags_override_the_model_and_pooling_stays_in_fp32(tmp_path, serve):
    library, source = embedder(tmp_path, modules.Pooling(8, "cls"), modules.Normalize())
    expected = SentenceTransformer(modules=[library[0], modules.Pooling(8, "mean")], device="cpu")
    expected.max_seq_length = 30
    with serve(source, "--pooling", "mean", "--no-normalize", "--max-length", "30", "--precision", "fp16") as server:
        assert_close(server.client.embed("m", TEXTS), expected.encode(TEXTS), atol=2e-2)
    graph = onnx.load(tmp_path / "models/m.model/model.onnx").graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    assert {each.data_type for each in graph.initializer if len(each.dims) == 2 and min(each.dims) > 1} == {
        onnx.TensorProto.FLOAT16
    }
    assert {types[node.input[0]] for node in graph.node if node.op_type == "ReduceSum"} == {onnx.TensorProto.FLOAT}
    assert b"site-packages" not in graph.SerializeToString()


def test_an_onnx_file_with_other_answers_is_refused_or_passed_over(tmp_path, serve, refusal):
    library, source = embedder(tmp_path, modules.Pooling(8, "mean"))
    shutil.copytree(hub_folders.encoder(tmp_path / "other") / "onnx", source / "onnx")
    assert "differ from its library's" in refusal(source, "--file", "onnx/model.onnx")
    with serve(source) as server:
        assert "passed over" in server.said
        assert_close(server.client.embed("m", TEXTS), library.encode(TEXTS))


def test_t5_is_exported_without_fused_attention(tmp_path, serve):
    config = hf.T5Config(vocab_size=10, d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2, pad_token_id=1)
    source = saved(tmp_path / "net", hf.T5EncoderModel(config))
    library = SentenceTransformer(str(source), device="cpu")
    library.max_seq_length = 512
    with serve(source, "--pooling", "mean") as server:
        assert_close(server.client.embed("m", TEXTS), library.encode(TEXTS, normalize_embeddings=True))


def gpt2_classifier(folder, **options):
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 32, "vocab_size": 10, "initializer_range": 0.5}
    model = hf.GPT2ForSequenceClassification(hf.GPT2Config(**sizes, num_labels=4, **options))
    saved(folder, model, pad_token=None, eos_token="[PAD]")
    tokenizer = hub_folders.word_tokenizer()
    tokenizer.post_processor = None
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_a_gpt2_classifier_gives_its_lone_answer_beside_other_callers(tmp_path, serve, refusal):
    assert "pad_token_id" in refusal(gpt2_classifier(tmp_path / "without"))
    source = gpt2_classifier(tmp_path / "net", pad_token_id=3)
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(hub_folders.WORDS[4:], rng.integers(1, 9))) for _ in range(100)]
    expected = hf.pipeline("text-classification", str(source))(texts, top_k=None)
    with serve(source) as server, ThreadPoolExecutor(16) as callers:
        assert_same_classes(server.client.infer("m", {"text": texts}), expected)
        replies = callers.map(lambda text: server.client.infer("m", {"text": [text]}), texts)
        for reply, row in zip(replies, expected, strict=True):
            assert_same_classes(reply, [row])


def test_a_roberta_regression_gives_raw_values_up_to_its_last_position(tmp_path, serve):
    config = hf.RobertaConfig(**TEXT_SIZES, num_labels=1, problem_type="regression")
    source = saved(tmp_path / "net", hf.RobertaForSequenceClassification(config))
    expected = hf.pipeline("text-classification", str(source))(TEXTS, truncation=True, max_length=32)
    with serve(source) as server:
        assert_close(server.client.infer("m", {"text": TEXTS})["values"], [[each["score"]] for each in expected])


def test_clip_embeds_images_through_its_projection(tmp_path, serve):
    model = hf.CLIPModel(hf.CLIPConfig(text_config=SIZES, vision_config=IMAGE_SIZES, projection_dim=6)).eval()
    processor = hf.CLIPImageProcessorPil(size={"shortest_edge": 18}, crop_size={"height": 16, "width": 16})
    for part in (model, processor):
        part.save_pretrained(tmp_path / "net")
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([[1, 2]]), **processor(PICTURES, return_tensors="pt")).image_embeds
    with serve(tmp_path / "net", "--normalize") as server:
        assert_close(server.client.infer("m", {"image": FILES})["embedding"], expected.numpy())


def test_a_processor_with_rules_of_its_own_is_caught(tmp_path, refusal):
    hf.ViTForImageClassification(hf.ViTConfig(**IMAGE_SIZES, num_labels=3, initializer_range=0.5)).save_pretrained(
        tmp_path / "net"
    )
    hf.MobileViTImageProcessorPil(size={"shortest_edge": 18}, crop_size=16).save_pretrained(tmp_path / "net")
    assert "differ from its library's" in refusal(tmp_path / "net")


def test_missing_weights_are_not_filled_at_random(tmp_path, refusal):
    source = saved(tmp_path / "net", hf.BertModel(hf.BertConfig(**TEXT_SIZES)))
    for task in ("classify-text", "rerank"):
        assert "its weights lack classifier." in refusal(source, "--task", task)


def test_no_code_is_run_and_no_pickle_opened(tmp_path, refusal, monkeypatch):
    _, source = embedder(tmp_path, modules.Pooling(8, "mean"), modules.Dense(8, 6))
    opened = []
    monkeypatch.setattr(torch, "load", lambda *arguments, **options: opened.append(arguments))
    (source / "2_Dense/model.safetensors").rename(source / "2_Dense/pytorch_model.bin")
    assert "model.safetensors" in refusal(source)
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((source / "config.json").read_text())
    hub_folders.write(source, "config.json", config | {"auto_map": {"AutoModel": "own.Model"}})
    assert "never run" in refusal(source)
    assert (opened, (tmp_path / "ran").exists()) == ([], False)


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_rules_of_each_known_processor_are_its_librarys(tmp_path, name):
    """An ONNX file is imported on these rules where the library is not at hand."""
    kind = getattr(hf, f"{name}ImageProcessorPil")
    configs = [{}, {"size": 41, "crop_size": 30}, {"size": {"height": 44, "width": 38}, "crop_size": 33, "resample": 0}]
    if name == "ConvNext":
        configs = [{}, {"size": 41}, {"size": {"shortest_edge": 50}, "crop_pct": 0.7}]
    elif name == "Siglip":
        del configs[1]
    models.save(tmp_path / "m.model.onnx", "same (float[] x) => (float[] y) { y = Identity(x) }")
    for at, config in enumerate(configs):
        recipe = Recipe("m", [Port("x", np.dtype("f4"), None)], [])
        recipe.read_images(known_preparation({"image_processor_type": f"{name}ImageProcessor", **config}, ""))
        hub_folders.write(tmp_path, f"p{at}.pipeline.json", recipe.document | {"outputs": {"pixels": "$model"}})
    with InProcess(models=tmp_path) as server:
        for at, config in enumerate(configs):
            expected = kind(**config)(PICTURES, return_tensors="np")["pixel_values"]
            assert_close(server.client.infer(f"p{at}", {"image": FILES})["pixels"], expected)
