"""`attnproc compare`, on tiny pipelines that are saved to disk."""

import json
import shutil
import sys
import warnings

import diffusers
import miniwan
import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import attnproc
from attnproc.cli.compare import inputs
from attnproc.cli.main import main
from attnproc.tools.compare import CandidateRunner
from tests.models import tiny
from tests.processors.pipelines import build_image_vae

IMAGE_FLAGS = ["--prompt", "cat", "--size", 128, 192, "--steps", 2, "--guidance", 1, "--seed", 3]
VIDEO_FLAGS = ["--prompt", "cat", "--size", 5, 32, 32, "--steps", 2]


def save_image_pipeline(directory):
    """Save a tiny Stable Diffusion pipeline with a text encoder and a VAE, and `lora.safetensors` for its UNet."""
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<unk>": 1, "cat": 2}, "<unk>"))
    text_config = transformers.CLIPTextConfig(
        vocab_size=3, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, bos_token_id=0,
        eos_token_id=1,
    )  # fmt: skip
    unet = tiny.build_model(
        "UNet2DConditionModel", in_channels=1, out_channels=1, block_out_channels=(16,), layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",), up_block_types=("CrossAttnUpBlock2D",), cross_attention_dim=8,
        attention_head_dim=1, norm_num_groups=1, sample_size=8,
    )  # fmt: skip
    for name, weight in unet.named_parameters():  # Make the image depend visibly on self-attention.
        weight.data *= 10 if ".attn1." in name and name.endswith("weight") else 1
    pipe = diffusers.StableDiffusionPipeline(
        build_image_vae(), transformers.CLIPTextModel(text_config),
        transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="<pad>", model_max_length=4), unet,
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False), None, None, requires_safety_checker=False,
    )  # fmt: skip
    pipe.save_pretrained(directory / "sd")
    unet.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, target_modules=["to_v"], init_lora_weights=False))
    weights = peft.get_peft_model_state_dict(unet)
    pipe.save_lora_weights(directory, weights, weight_name="lora.safetensors")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A directory with the pipelines `sd` and `wan`, a LoRA, a recipe file and an image."""
    directory = tmp_path_factory.mktemp("inputs")
    save_image_pipeline(directory)
    tiny.save_wan_pipeline(directory / "wan")
    attnproc.save(tiny.make_sla_processor(dense_steps=0, dense_layers=0), directory / "sla.json")
    save_file({"transformer.other.lora_A.weight": torch.ones(2, 2)}, directory / "other.safetensors")
    Image.linear_gradient("L").resize((64, 64)).save(directory / "gradient.png")
    return directory


@pytest.fixture
def output(tmp_path):
    return tmp_path / "new" / "results"


@pytest.fixture
def run_compare(files, output, monkeypatch):
    """A function that runs the command in `files` with the given flags, and returns its report."""
    monkeypatch.chdir(files)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def run(model, *flags):
        recipe = [] if "--recipe" in flags else ["--recipe", "sla.json"]
        main(["compare", str(model), "--device", "cpu", "--output", str(output), *recipe, *map(str, flags)])
        return json.loads((output / "report.json").read_text(), parse_constant=pytest.fail)

    return run


def assert_image_matches(path, expected):
    np.testing.assert_allclose(np.array(Image.open(path)), expected * 255, atol=0.51)


def test_images_and_report_match_the_pipeline_with_a_lora(run_compare, output, capsys):
    report = run_compare("sd", *IMAGE_FLAGS, "--lora", "lora.safetensors:0.5", "--offload")
    assert sorted(x.name for x in output.iterdir()) == ["report.json", "side-by-side.png", "sla.png", "stock.png"]
    pipe = diffusers.DiffusionPipeline.from_pretrained("sd")

    def generate():
        generator = torch.Generator().manual_seed(3)
        return pipe("cat", 128, 192, 2, guidance_scale=1, generator=generator, output_type="np").images[0]

    without_lora = generate()
    pipe.load_lora_weights(".", weight_name="lora.safetensors", adapter_name="lora")
    pipe.set_adapters("lora", 0.5)
    pipe.enable_model_cpu_offload(device=torch.device("cpu"))
    stock = generate()
    with attnproc.optimize(pipe, attnproc.load("sla.json")), attnproc.record(error=True):
        sparse, layers = generate(), attnproc.report(pipe)
    assert min(np.abs(stock - x).max() for x in (without_lora, sparse)) > 2 / 255
    assert_image_matches(output / "stock.png", stock)
    assert_image_matches(output / "sla.png", sparse)
    result = report["results"]["sla"]
    assert result["report"] == layers.to_dict()
    assert result["error"] > 0 and result["sparse_calls"] > 0
    assert result["psnr"] == pytest.approx(-10 * np.log10(np.square(sparse - stock).mean()), abs=0.01)
    assert report["system"]["versions"]["diffusers"] == diffusers.__version__ and report["failures"] == {}
    assert report["flags"]["lora"] == ["lora.safetensors:0.5"] and result["file"] == "sla.png"
    assert any("No LoRA keys associated to CLIPTextModel" in x for x in report["warnings"]["loading"])
    assert "attention error" in capsys.readouterr().out


def test_input_image_and_extra_argument_reach_another_pipeline_class(run_compare, output):
    flags = [
        "--prompt",
        "cat",
        "--steps",
        "2",
        "--image",
        "gradient.png",
        "--argument",
        "strength=0.5",
        "--skip-errors",
    ]
    report = run_compare("sd", *flags, "--pipeline", "StableDiffusionImg2ImgPipeline")
    expected = diffusers.StableDiffusionImg2ImgPipeline.from_pretrained("sd")(
        "cat", Image.open("gradient.png").convert("RGB"), 0.5, 2, generator=torch.Generator().manual_seed(0),
        output_type="np",
    ).images[0]  # fmt: skip
    assert_image_matches(output / "stock.png", expected)
    assert report["results"]["sla"]["error"] is None


def test_preset_saves_videos_and_reports_warnings_and_dense_reasons(run_compare, output):
    flags = "--recipe", "faithful", "--set", "compile=false", "sparsity=0.5", "--argument", "max_sequence_length=8"
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        report = run_compare("wan", *VIDEO_FLAGS, "--guidance", 1, *flags)
    for name in ("stock", "faithful", "side-by-side"):
        assert pytest.importorskip("imageio_ffmpeg").count_frames_and_secs(str(output / f"{name}.mp4"))[0] == 5
    result = report["results"]["faithful"]
    assert "shorter than min_tokens" in result["report"]["layers"]["transformer.blocks.1.attn1"]["reason"]
    assert any("made no sparse call" in x for x in report["warnings"]["faithful"])
    assert "sparsity=0.5" in result["setup"]["recipe"]["processors"]["*"]


def test_miniwan_runs_on_embeddings_and_saves_latent_frames(run_compare, output, tmp_path, monkeypatch, capsys):
    miniwan.load().save_pretrained(tmp_path / "miniwan")
    save_file({"prompt_embeds": miniwan.embed_prompt(torch.tensor([0]), torch.tensor([2]))}, tmp_path / "text.st")
    with pytest.raises(SystemExit, match="2"):
        run_compare(tmp_path / "miniwan", "--prompt", "cat")
    assert "without a text encoder" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    run_compare(tmp_path / "miniwan", "--tensors", tmp_path / "text.st", *VIDEO_FLAGS[2:], "--guidance", 1)
    with Image.open(output / "sla.webp") as video:
        assert (video.n_frames, video.size) == (2, (4, 4))


def test_modular_checkpoint_is_loaded_with_all_components(run_compare, files, tmp_path, capsys):
    checkpoint = shutil.copytree(files / "wan", tmp_path / "modular")
    tiny.build_wan(in_channels=16, out_channels=16).model.save_pretrained(checkpoint / "transformer")
    vae_config = dict(z_dim=16, num_res_blocks=1, latents_mean=[0] * 16, latents_std=[1] * 16)
    diffusers.AutoencoderKLWan(3, **vae_config).save_pretrained(checkpoint / "vae")
    diffusers.ModularPipeline.from_pretrained(str(checkpoint)).save_config(checkpoint)
    (checkpoint / "model_index.json").unlink()
    report = run_compare(checkpoint, *VIDEO_FLAGS, "--argument", "max_sequence_length=8")
    assert report["pipeline"]["class"] == "WanModularPipeline" and report["results"]["sla"]["file"] == "sla.mp4"
    shutil.rmtree(checkpoint / "vae")
    with pytest.raises(SystemExit, match="2"):
        run_compare(checkpoint, *VIDEO_FLAGS, "--overwrite")
    assert "its vae could not be loaded" in capsys.readouterr().err


def test_failed_recipe_is_reported_and_later_recipes_still_run(run_compare, output, tmp_path):
    attnproc.save(attnproc.DenseProcessor(backend="hopper"), tmp_path / "gpu.json")
    with pytest.raises(SystemExit, match="gpu failed"):
        run_compare("sd", *IMAGE_FLAGS, "--recipe", tmp_path / "gpu.json", "sla.json")
    report = json.loads((output / "report.json").read_text())
    assert list(report["results"]) == ["stock", "sla"] and "BackendError" in report["failures"]["gpu"]


def test_interrupt_keeps_finished_results_which_are_replaced_only_on_request(run_compare, output, monkeypatch, capsys):
    measure_candidate = CandidateRunner.measure_candidate

    def interrupt_after_stock(runner, candidate, label, stock):
        if stock is not None:
            raise KeyboardInterrupt
        return measure_candidate(runner, candidate, label, stock)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CandidateRunner, "measure_candidate", interrupt_after_stock)
        run_compare("sd", *IMAGE_FLAGS)
    saved_files = {x: x.read_bytes() for x in output.iterdir()}
    assert output / "stock.png" in saved_files
    for flags, message in ([], "pass --overwrite"), (["--overwrite", "--image", output / "stock.png"], "is an input"):
        with pytest.raises(SystemExit, match="2"):
            run_compare("sd", *IMAGE_FLAGS, *flags)
        assert message in capsys.readouterr().err and saved_files == {x: x.read_bytes() for x in output.iterdir()}
    assert list(run_compare("sd", *IMAGE_FLAGS, "--overwrite")["results"]) == ["stock", "sla"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("./absent --prompt cat", "no such directory"),
        (". --prompt cat", "neither a model_index.json nor"),
        ("lora.safetensors --prompt cat", "it is a file"),
        ("sd", "needs a --prompt"),
        ("sd --prompt cat --recipe fastest", "(did you mean 'fast'?)"),
        ("sd --prompt cat --recipe gradient.png", "--recipe: gradient.png: the file is not JSON"),
        ("sd --prompt cat --recipe sla.json ./sla.json", "already in use"),
        ("sd --prompt cat --set sparsty=0.5", "(did you mean 'sparsity'?)"),
        ("sd --prompt cat --set sparsity", "expected NAME=VALUE"),
        ("sd --prompt cat --size 64", "[FRAMES] HEIGHT WIDTH"),
        ("sd --prompt cat --size 5 64 64", "--size takes HEIGHT WIDTH"),
        ("sd --prompt cat --size 65 64", "stock pipeline failed"),
        ("sd --prompt cat --steps 0", "--steps must be"),
        ("sd --prompt cat --fps 0", "--fps must be"),
        ("sd --prompt cat --steps 2 --argument num_inference_steps=3", "more than one flag"),
        ("sd --prompt cat --argument etta=1", "(did you mean 'eta'?)"),
        ("sd --prompt cat --image gradient.png", "with --pipeline"),
        ("sd --prompt cat --image sla.json", "--image sla.json: "),
        ("sd --prompt cat --tensors sla.json", "--tensors sla.json: "),
        ("sd --prompt cat --pipeline AutoencoderKL", "no pipeline class 'AutoencoderKL'"),
        ("sd --prompt cat --lora absent.safetensors:2", "no such file"),
        ("sd --prompt cat --lora other.safetensors", "none of its weights matches"),
        ("sd --prompt cat --lora-2 lora.safetensors", "no transformer_2"),
        ("sd --prompt cat --output sla.json/results", "not a writable directory"),
        ("sd --prompt cat --colour red", "unrecognized arguments: --colour"),
    ],
)
def test_invalid_model_or_flag_gets_one_line_and_writes_nothing(run_compare, output, flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_compare(*flags.split())
    stderr = capsys.readouterr().err
    last_line = stderr.splitlines()[-1]
    assert last_line.startswith("attnproc") and message in last_line and "usage:" not in stderr
    assert not output.parent.exists()


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [[], ["--offload"], ["--offload", "sequential"]], ids=["none", "model", "layers"])
def test_report_describes_the_gpu_and_its_peak_memory(run_compare, offload):
    report = run_compare("sd", *IMAGE_FLAGS, "--device", "cuda", "--lora", "lora.safetensors", *offload)
    result = report["results"]["sla"]
    assert report["system"]["gpu"]["name"] == torch.cuda.get_device_name()
    assert result["peak_memory"] > 0 and result["sparse_calls"] > 0 and 0 < result["error"] < 2


def test_guidance_goes_to_true_cfg_scale_where_guidance_scale_is_ignored():
    pipe = diffusers.QwenImagePipeline(None, None, None, None, tiny.build_qwen_image().model)
    arguments = inputs.adapt_arguments(pipe, {"guidance_scale": 3, "prompt_embeds": None}, 0, torch.device("cpu"))
    assert arguments["true_cfg_scale"] == 3 and "guidance_scale" not in arguments


def test_16_bit_gray_image_is_scaled_and_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Rotate by 90 degrees clockwise.
    Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)).save(tmp_path / "gray.png", exif=exif)
    assert np.array(inputs._read_image(tmp_path / "gray.png")).tolist() == [[[0] * 3], [[100] * 3], [[255] * 3]]
