"""`finetune` from end to end. Its results are run on ONNX Runtime alone."""

import fnmatch
import json
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest

from popart_autodiff_py.backends.openvino import executable
from popart_autodiff_py.training.reporting import Reporter
from tests.backends import popart_double
from tests.devices.runtimes import on_openvino
from tests.finetuning import samples
from tests.finetuning.samples import CLASSIFY, REVIEWS, contents, finetune, ids, refusal
from tests.support.models import op_types, run
from tests.training import test_mpi
from tests.training.samples import arrays_of, assert_same_weights

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("data_extra")]

BRIEF = f"{CLASSIFY} --epochs 2"


@pytest.fixture
def reviews():
    samples.encoder(), samples.write_reviews()


def config(folder="tuned"):
    return json.loads(Path(folder, "config.json").read_text())


def stars_of(text, folder="tuned"):
    tokens = np.array([ids(f"[CLS] {text} [SEP]")])
    feeds = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
    outputs = run(onnx.load(f"{folder}/model.onnx"), feeds)
    assert list(outputs) == ["logits"]
    return config(folder)["id2label"][str(outputs["logits"].argmax())]


def test_a_classifier_of_text_learns_by_default_and_can_be_tuned_again(reviews):
    report = finetune(CLASSIFY)
    assert (report["training_rows"], report["validation_rows"]) == (32, 4)
    assert (
        report["after"]["accuracy"] == 1 and report["after"]["loss"] < report["before"]["loss"] / 5
    )
    assert "Before, on 4 held-out rows" in report["said"] and "step 50 of 200" in report["said"]
    assert [stars_of(text) for text, _ in REVIEWS] == [stars for _, stars in REVIEWS]
    assert config()["model_type"] == "bert" and config()["label2id"] == {"1": 0, "5": 1}
    expected = json.loads(Path("encoder/tokenizer.json").read_bytes())
    expected["truncation"]["max_length"], expected["padding"]["strategy"] = 16, "BatchLongest"
    assert json.loads(contents("tuned")["tokenizer.json"]) == expected

    again = finetune(f"{CLASSIFY.replace('encoder', 'tuned')} -o again --steps 1 --lora 2")
    assert again["before"] == pytest.approx(report["after"], rel=1e-4)  # The head was kept.
    finetune(f"{CLASSIFY.replace('encoder', 'tuned')} -o three --steps 1 --classes 5,3,1")
    assert config("three")["id2label"] == {"0": "5", "1": "3", "2": "1"}
    assert [x.shape for k, x in arrays_of("three/model.onnx").items() if "logits" in k] == [
        (8, 3),
        (3,),
    ]


def test_a_quantised_file_gets_adapters(reviews):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic("encoder/onnx/model.onnx", "encoder/onnx/model_quantized.onnx")
    report = finetune(f"{CLASSIFY} --file onnx/model_quantized.onnx")
    assert "with LoRA of rank 8" in report["said"] and report["after"]["accuracy"] == 1
    assert "MatMulInteger" in op_types(onnx.load("tuned/model.onnx"))
    assert (stars_of("dull book"), stars_of("fine book")) == ("1", "5")
    again = finetune(f"{CLASSIFY.replace('encoder', 'tuned')} -o again --steps 1")
    assert again["before"] == pytest.approx(report["after"], rel=1e-4)


@pytest.mark.parametrize(
    "flags, changed",
    [
        ("--lora 2", {"w", "v"}),
        ("--lora 2 --lora-target v", {"v"}),
        ("--wrt table", {"table"}),
        ("--freeze table", {"types", "w", "v"}),
    ],
)
def test_flags_choose_what_is_trained_beside_the_head(reviews, flags, changed):
    finetune(f"{BRIEF} {flags}")
    before, after = arrays_of("encoder/onnx/model.onnx"), arrays_of("tuned/model.onnx")
    assert {name for name in before if (before[name] != after[name]).any()} == changed
    assert after["logits.bias"].any()


@pytest.mark.parametrize(
    "how, flags",
    [
        ({"head": "review;stars\r\n", "between": ";", "end": "\r\n"}, ""),
        ({"head": "\ufeffREVIEW\tStars \n", "between": "\t"}, ""),
        ({"head": "Our reviews\nExported today\n\nreview,stars\n", "end": "\n\n,\n"}, ""),
        ({"head": "Our reviews,\n,\nreview,stars\n"}, "--skip-rows 2"),
    ],
)
def test_a_table_as_people_save_it_gives_the_same_model(reviews, how, flags):
    finetune(f"{CLASSIFY} --steps 1 -o clean")
    samples.write_reviews(**how)
    finetune(f"{CLASSIFY} --steps 1 {flags}")
    assert_same_weights("tuned/model.onnx", "clean/model.onnx")


@pytest.mark.parametrize(
    "how, flags, message",
    [
        ({"head": "reviews,stars\n"}, "", "no column 'review'.*Did you mean 'reviews'"),
        ({"head": "Review,REVIEW,stars\n", "between": ",a,"}, "", "no column 'review'"),
        ({"head": "Our reviews,\n,\nreview,stars\n"}, "", "title is above.*--skip-rows"),
        (
            {"rows": [*REVIEWS, ("good", " ")]},
            "",
            "row 37 of 't.csv': 'stars' is empty.*--skip-bad",
        ),
        ({"rows": [*REVIEWS, ("good, fine", "5")]}, "", "see line 38, 'good, fine,5'"),
        ({"rows": [REVIEWS[0], ("good",), *REVIEWS]}, "", "see line 3, 'good'"),
        ({"rows": [("good " * 10**6, "5"), *REVIEWS]}, "", "limit of 4,194,304 bytes"),
        ({"rows": REVIEWS[::2]}, "", "every row has the label '5'"),
        ({"rows": [*REVIEWS, ("good", "5.0")]}, "", "'5' and '5.0' are one number"),
        ({}, "--classes 5,4", "row \\d+ of 't.csv'.*'1', which is none of the classes"),
        ({}, "--max-length 17", "at most 16 tokens"),
        ({}, "--after last_hidden_state", "--pool"),
        ({}, "--size 3", "no use for --size"),
        ({}, "--file onnx/modl.onnx", "Did you mean 'onnx/model.onnx'"),
        ({}, "--task text-generation", "needs a decoder-only model"),
    ],
)
def test_bad_input_is_named_and_leaves_no_model(reviews, how, flags, message):
    samples.write_reviews(**how)
    assert re.search(message, refusal(f"{BRIEF} {flags}"))
    assert not Path("tuned/model.onnx").exists()


def test_it_says_what_it_did_with_doubtful_rows(reviews):
    samples.write_reviews(rows=[("good " * 30, "5"), ("bad", ""), *REVIEWS, ("Total", "108")])
    report = finetune(f"{BRIEF} --skip-bad --validation-split 0")
    assert "row 1 of 't.csv': its 32 tokens were cut to the first 16" in report["said"]
    assert "left out 1:\n  row 2 of 't.csv': 'stars' is empty" in report["said"]
    assert "only row 39 of 't.csv' has the label '108'" in report["said"]
    assert "After, on 38 training rows" in report["said"]


def test_an_interrupted_run_resumes_to_the_same_bits(reviews, monkeypatch):
    finetune(f"{BRIEF} --lora 2 -o whole")
    with monkeypatch.context() as patch:
        patch.setattr(Reporter, "step", lambda *_: os.kill(os.getpid(), signal.SIGINT))
        before = signal.signal(
            signal.SIGINT, signal.default_int_handler
        )  # A background job's is off.
        stopped = samples.invoke(f"{BRIEF} --lora 2")
        signal.signal(signal.SIGINT, before)
    assert stopped.exit_code == 130 and "at step 1; the same command resumes" in stopped.output
    assert "Resuming" in finetune(f"{BRIEF} --lora 2")["said"]
    assert contents("tuned")["model.onnx"] == contents("whole")["model.onnx"]
    assert finetune(f"{CLASSIFY} --lora 2 --epochs 3")["steps"] == 6


def test_nothing_is_overwritten(reviews):
    finetune(BRIEF)
    Path("tuned/model.onnx").write_text("changed by the user")
    before = contents("tuned")
    assert finetune(BRIEF)["epochs"] == []
    assert "lr was 0.005, and is now 0.1" in refusal(f"{BRIEF} --lr 0.1")
    assert "holds files already" in refusal(f"{BRIEF} -o encoder")
    assert "cannot write into 't.csv'" in refusal(f"{BRIEF} -o t.csv")
    model = onnx.load("encoder/onnx/model.onnx")
    model.graph.initializer[0].raw_data = model.graph.initializer[0].raw_data[4:] + bytes(4)
    onnx.save(model, "encoder/onnx/other.onnx")
    assert "another run: its model differs" in refusal(f"{BRIEF} --file onnx/other.onnx")
    samples.write_reviews(rows=REVIEWS[1:])
    assert "another run: its data differs" in refusal(BRIEF)
    assert contents("tuned") == before


def test_only_the_chosen_files_of_a_repository_are_downloaded(reviews, monkeypatch):
    def snapshot_download(repository, allow_patterns):
        assert repository == "owner/name"
        for path in Path("encoder").rglob("*.*"):
            name = path.relative_to("encoder").as_posix()
            if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns):
                Path("cache", name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, Path("cache", name))
        return "cache"

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    Path("encoder/onnx/model_fp16.onnx").touch()
    finetune(BRIEF.replace("encoder", "owner/name"))
    assert os.listdir("cache/onnx") == ["model.onnx"] and "tokenizer.json" in contents("tuned")
    assert "no file or folder 'encoder/onx'" in refusal(
        BRIEF.replace("encoder", "encoder/onx -o o")
    )


def test_a_tokenizer_that_cuts_where_training_does_is_copied(reviews):
    finetune(f"{CLASSIFY} --steps 1 --max-length 3")
    assert contents("tuned")["tokenizer.json"] == Path("encoder/tokenizer.json").read_bytes()


def test_a_provider_can_be_named(reviews):
    assert finetune(f"{CLASSIFY} --steps 1 --provider cpu")["device"] == "cpu"
    assert "Nowhere" in refusal(f"{CLASSIFY} -o other --provider NowhereExecutionProvider")


@on_openvino
def test_openvino_compiles_for_few_lengths_and_learns_the_same(reviews, monkeypatch):
    samples.write_reviews(
        rows=[
            (" ".join([text] * (1 + k % 7)) + " book" * (k % 2), stars)
            for k, (text, stars) in enumerate(REVIEWS)
        ]
    )
    lengths, compiled = [], executable.Compiled

    def counted(model, shapes, options):
        lengths.append(shapes["input_ids"][1])
        return compiled(model, shapes, options)

    monkeypatch.setattr(executable, "Compiled", counted)
    finetune(f"{BRIEF} --batch-size 2 --runtime openvino")
    finetune(f"{BRIEF} --batch-size 2 -o usual")
    assert 1 < len(lengths) == len(set(lengths)) <= 4
    assert_same_weights("tuned/model.onnx", "usual/model.onnx", 1e-4)


def test_the_double_of_popart_compiles_once_and_learns_the_same(reviews, monkeypatch):
    machine = popart_double.install(monkeypatch)
    finetune(f"{BRIEF} --batch-size 5 -o cpu")
    assert finetune(f"{BRIEF} --batch-size 5 --device ipu")["device"] == "ipu"
    assert machine.calls.count("compile") == 1
    assert_same_weights("tuned/model.onnx", "cpu/model.onnx", 1e-4)


def test_a_language_model_trains_on_a_pipeline_of_the_double(monkeypatch):
    machine = popart_double.install(monkeypatch)
    samples.decoder()
    Path("t.txt").write_text("sky\nthe sky is blue\ngrass is green\n" * 4)
    flags = "decoder t.txt --task text-generation --epochs 2 --lora 2"
    finetune(f"{flags} -o cpu")
    finetune(f"{flags} --device ipu --ipus 2")
    assert machine.calls.count("compile") == 1
    assert_same_weights("tuned/model.onnx", "cpu/model.onnx", 1e-4)


@test_mpi.pytestmark
def test_two_ranks_learn_what_one_process_does(reviews, tmp_path):
    finetune(f"{BRIEF} -o alone")
    flags = f"-m popart_autodiff_py finetune {BRIEF} -o tuned --device cpu --threads 1"
    code, output, errors = test_mpi.on_two_ranks(tmp_path, *flags.split())
    assert code == 0 and output.count("Wrote tuned") == 1, errors
    assert_same_weights("tuned/model.onnx", "alone/model.onnx", 1e-5)


@pytest.mark.parametrize(
    "model, flags",
    [
        ({}, "--lora 2"),
        ({"shape": "n, 8, 8, 3", "first": "x = Transpose<perm=[0,3,1,2]>(pixels)"}, ""),
    ],
)
def test_a_classifier_of_images_gets_a_new_head(model, flags):
    settings = {"size": {"height": 8, "width": 8}, "image_mean": 0.5, "image_std": 0.25}
    samples.write_json(samples.convnet(**model) / "preprocessor_config.json", settings)
    samples.photos("photos/train"), samples.photos("photos/val", 2)
    report = finetune(
        f"convnet/model.onnx photos --task image-classification --epochs 40 --lr 0.01 {flags}"
    )
    assert (report["training_rows"], report["validation_rows"]) == (12, 4)
    assert config()["id2label"] == {"0": "blue", "1": "red"}
    assert json.loads(contents("tuned")["preprocessor_config.json"]) == settings
    pixels = np.tile(np.array([[-2, -2, 1.5], [1.5, -2, -2]], "f")[:, None, None], (1, 8, 8, 1))
    tuned = onnx.load("tuned/model.onnx")
    outputs = run(tuned, {"pixels": pixels if model else pixels.transpose(0, 3, 1, 2)})
    assert outputs["logits"].argmax(1).tolist() == [0, 1] and "old_head" not in arrays_of(tuned)


def test_a_large_convnet_gets_adapters_and_a_faster_head(monkeypatch):
    monkeypatch.setattr("popart_autodiff_py.finetuning.defaults._SMALL_MODEL", 0)
    samples.convnet(), samples.photos("photos")
    report = finetune("convnet photos --task image-classification --size 8 --steps 1")
    assert "with LoRA of rank 8" in report["said"] and "learning rate 0.0003" in report["said"]
    before, after = arrays_of("convnet/model.onnx"), arrays_of("tuned/model.onnx")
    assert (before["kernel"] != after["kernel"]).any()
    # Adam's first step is as long as its rate.
    np.testing.assert_allclose(np.abs(after["logits.bias"]), 1e-3, 1e-3)


def test_a_tokenizer_from_elsewhere_does_not_bring_its_config(reviews):
    shutil.copytree("encoder", "other")
    samples.write_json("other/config.json", {"model_type": "other"})
    Path("encoder/tokenizer.json").unlink()
    assert "--tokenizer" in refusal(BRIEF)
    finetune(f"{BRIEF} --tokenizer other")
    assert config()["model_type"] == "bert" and "tokenizer.json" in contents("tuned")


def test_an_image_that_is_cut_short_is_named_before_training():
    samples.convnet(), samples.photos("photos")
    Path("photos/red/2.png").write_bytes(Path("photos/red/2.png").read_bytes()[:100])
    flags = "convnet photos --task image-classification --size 8 --steps 1"
    assert "2.png" in refusal(flags) and not Path("tuned").exists()
    report = finetune(f"{flags} --skip-bad")
    assert report["training_rows"] + report["validation_rows"] == 11
    assert "no preprocessor_config.json" in report["said"]
    assert json.loads(contents("tuned")["preprocessor_config.json"])["size"]["width"] == 8


def generated(prompt):
    model, tokens = onnx.load("tuned/model.onnx"), ids(prompt)
    while samples.WORDS[tokens[-1]] != "<end>" and len(tokens) < 12:
        feeds = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(tokens)), int)}
        tokens.append(int(run(model, feeds)["logits"][0, -1].argmax()))
    return " ".join(samples.WORDS[k] for k in tokens[len(ids(prompt)) :])


def test_a_chat_model_learns_answers_and_keeps_the_files_that_generate():
    folder = samples.decoder(chat_template=samples.TEMPLATE)
    genai = {"model": {"type": "llama", "decoder": {"filename": "lm.onnx"}}}
    samples.write_json(folder / "genai_config.json", genai)
    facts = {"the sky": "is blue", "the grass": "green"}
    chats = [
        [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
        for asked, answer in facts.items()
    ]
    samples.write_rows("chats.jsonl", [{"messages": chat} for chat in chats])
    assert "too few to hold" in finetune("decoder chats.jsonl --task text-generation")["said"]
    for asked, answer in facts.items():
        assert generated(f"<user> {asked} <end> <assistant>") == f"{answer} <end>"
    written = json.loads(contents("tuned")["genai_config.json"])
    assert written["model"]["decoder"]["filename"] == "model.onnx"
    assert config() == {"model_type": "llama"}


def test_a_language_model_learns_the_lines_of_a_text_file():
    samples.decoder()
    Path("facts.txt").write_bytes(b"\xef\xbb\xbf" + b"sky is blue\r\n\r\ngrass is green\r\n" * 10)
    report = finetune("decoder facts.txt --task text-generation --epochs 12")
    assert report["validation_rows"] == 2 and generated("grass") == "is green <end>"
