"""Fine-tune a Wan model to a high sparsity, by distilling it from its own dense generations. It needs no data set.

accelerate launch --mixed_precision bf16 examples/finetune.py
accelerate launch --mixed_precision bf16 examples/finetune.py --checkpoint Wan-AI/Wan2.1-T2V-1.3B-Diffusers \
    --prompts prompts.txt --size 81 480 832 --clips 1 --batch 1 --rate 1e-5

Every fourth prompt is held out of training and used to measure the PSNR.
"""

import argparse
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import miniwan
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from demo import parse_positive_int
from diffusers import WanPipeline
from torch.utils.data import DataLoader

import attnproc

METHODS = {
    "vsa": attnproc.SparseVSAProcessor,
    "sla": functools.partial(attnproc.SparseSLAProcessor, linear_branch=True),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--method", choices=METHODS, default="vsa")
    parser.add_argument("--sparsity", type=float, default=0.95)
    parser.add_argument("--updates", type=parse_positive_int, default=400, help="optimizer steps")
    parser.add_argument("--batch", type=parse_positive_int, default=4)
    parser.add_argument("--rate", type=float, default=5e-4, help="the initial learning rate, which decays to 0")
    parser.add_argument("--clips", type=parse_positive_int, default=4, help="clips to generate for each prompt")
    parser.add_argument("--steps", type=parse_positive_int, default=20, help="denoising steps")
    parser.add_argument(
        "--size", type=parse_positive_int, nargs=3, metavar=("FRAMES", "HEIGHT", "WIDTH"), default=(45, 256, 384)
    )
    parser.add_argument(
        "--checkpoint", help="a Wan 2.1 text-to-video pipeline (Hub name or directory); default: MiniWan"
    )
    parser.add_argument("--prompts", type=Path, help="for --checkpoint: a text file with 4 or more lines of prompts")
    parser.add_argument("--output", type=Path, default=Path("finetuned"), help="directory to save the transformer in")
    return parser


def load_pipeline(options: argparse.Namespace, device: torch.device) -> tuple[WanPipeline, list[dict[str, Any]]]:
    """Return the pipeline with a float32 transformer, and its keyword arguments for each prompt."""
    if options.checkpoint is None:
        pipe = miniwan.load(str(device))
        pairs = [(scene, (i + n) % 4 + 1) for i, scene in enumerate(miniwan.SCENES) for n in range(4)]
        prompts = [miniwan.make_pipeline_kwargs(pipe, scene, balls) for scene, balls in pairs]
        for prompt, name in itertools.product(prompts, ("prompt_embeds", "negative_prompt_embeds")):
            prompt[name] = prompt[name].repeat(options.clips, 1, 1)
        return pipe, prompts
    lines = options.prompts.read_text("utf-8-sig").splitlines() if options.prompts else []
    prompts = [{"prompt": [line] * options.clips, "output_type": "pt"} for line in lines if line.strip()]
    if len(prompts) < 4:
        raise ValueError("--checkpoint needs --prompts, a file with at least four prompts")
    pipe = WanPipeline.from_pretrained(
        options.checkpoint, torch_dtype={"text_encoder": torch.bfloat16, "default": None}
    )
    if pipe.transformer_2 is not None:
        raise ValueError("--checkpoint has two transformers, but this script trains only one")
    pipe.transformer.enable_gradient_checkpointing()
    return pipe.to(device), prompts


def main(argv: Sequence[str] | None = None) -> None:
    """Record the dense model's predictions, train the sparse model to match them, and save it to `--output`."""
    parser, accelerator = make_parser(), Accelerator()
    options = parser.parse_args(argv)
    try:
        processor = METHODS[options.method](sparsity=options.sparsity)
        pipe, prompts = load_pipeline(options, accelerator.device)
        options.output.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    set_seed(0)
    pipe.set_progress_bar_config(disable=True)

    def generate_clips(index: int, **overrides: Any) -> torch.Tensor:
        """Run the pipeline on `prompts[index]`, with `index` as the seed."""
        kwargs = prompts[index] | dict(zip(("num_frames", "height", "width"), options.size, strict=True))
        kwargs |= dict(num_inference_steps=options.steps, generator=torch.Generator().manual_seed(index))
        with accelerator.autocast():
            return pipe(**kwargs | overrides).frames

    def generate_held_out_clips() -> torch.Tensor:
        clips = torch.cat([generate_clips(index) for index in range(3, len(prompts), 4)])
        return clips.float() if options.checkpoint else miniwan.decode(clips)

    def measure_mean_psnr() -> float:
        return sum(map(miniwan.compute_psnr, generate_held_out_clips(), dense_clips)) / len(dense_clips)

    # The dense model's inputs and prediction at every step of every training clip.
    samples: list[tuple[torch.Tensor, ...]] = []

    def record_samples(model: Any, args: tuple, inputs: dict[str, Any], output: tuple) -> None:
        tensors = inputs["hidden_states"], inputs["timestep"], inputs["encoder_hidden_states"], output[0]
        samples.extend(zip(*(x.cpu() for x in tensors), strict=True))

    with pipe.transformer.register_forward_hook(record_samples, with_kwargs=True):
        for index in range(len(prompts)):
            if index % 4 != 3:
                generate_clips(index, output_type="latent")
    dense_clips = generate_held_out_clips()

    attnproc.apply(pipe, processor)  # This adds parameters, so it must precede the optimizer.
    psnr_before = measure_mean_psnr()
    accelerator.print(f"{processor!r} on {len(dense_clips)} unseen clips: {psnr_before:.1f} dB before training")
    optimizer = torch.optim.AdamW(pipe.transformer.parameters(), options.rate, weight_decay=0)
    loader = DataLoader(samples, options.batch, shuffle=True)
    model, optimizer, loader = accelerator.prepare(pipe.transformer.train(), optimizer, loader)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for update, (*inputs, target) in zip(range(options.updates), batches, strict=False):
        loss = F.mse_loss(model(*inputs).sample.float(), target.float())
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = options.rate * min((update + 1) / 10, 1 - update / options.updates)
        optimizer.step()
        optimizer.zero_grad()
        if update % 50 == 0:
            accelerator.print(f"update {update}: loss {loss.item():.5f}")

    pipe.transformer.eval()
    psnr_after = measure_mean_psnr()
    accelerator.print(f"{psnr_after:.1f} dB after {options.updates} updates ({psnr_after - psnr_before:+.1f})")
    if accelerator.is_main_process:
        pipe.transformer.save_pretrained(options.output)
        print(f"Use from_pretrained, then attnproc.load_trained(pipe, {str(options.output)!r}, {options.sparsity})")
    accelerator.end_training()


if __name__ == "__main__":
    main()
