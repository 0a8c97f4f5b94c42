"""Studies of output quality that need MiniWan or a pretrained model. See docs/benchmarks.md."""
