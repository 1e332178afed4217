import json
import re

COMMON = [
    *("--trackio.enable=false", "--policy.push_to_hub=false", "--policy.device=cpu", "--num_workers=0"),
    *("--policy.pretrained_backbone_weights=null", "--dataloader_multiprocessing_context=fork"),
    *("--batch_size=4", "--steps=14", "--save_freq=5"),  # an epoch has six batches, and the last is short
]
ACT = [
    *COMMON,
    *("--policy.type=act", "--policy.dim_model=16", "--policy.n_heads=2", "--policy.dim_feedforward=16"),
    *("--policy.n_encoder_layers=1", "--policy.n_vae_encoder_layers=1", "--policy.latent_dim=4"),
    *("--policy.chunk_size=3", "--policy.n_action_steps=3", "--policy.optimizer_lr=0.01"),
]
DIFFUSION = [
    *COMMON,
    *("--policy.type=diffusion", "--policy.down_dims=[8,16]", "--policy.diffusion_step_embed_dim=8"),
    *("--policy.horizon=4", "--policy.n_action_steps=2", "--policy.drop_n_last_frames=1"),
    *("--policy.num_train_timesteps=4", "--policy.scheduler_warmup_steps=3", "--policy.optimizer_lr=0.01"),
]
VQBET = [
    *COMMON,
    *("--policy.type=vqbet", "--policy.n_obs_steps=2", "--policy.crop_shape=[36,36]", "--policy.gpt_block_size=32"),
    *("--policy.gpt_n_layer=1", "--policy.gpt_n_head=2", "--policy.gpt_input_dim=8", "--policy.gpt_output_dim=8"),
    *("--policy.gpt_hidden_dim=8", "--policy.vqvae_embedding_dim=8", "--policy.vqvae_enc_hidden_dim=8"),
    *("--policy.n_vqvae_training_steps=4", "--policy.scheduler_warmup_steps=1"),
]


def into(directory, arguments):
    return [*arguments, f"--output_dir={directory}"]


def models(directory):
    """The bytes of every file of every model. A config names the run's directory, which is taken out."""
    paths = sorted(directory.glob("checkpoints/[0-9]*/pretrained_model*/**/*.*"))
    return {str(path.relative_to(directory)): re.sub(rb'"output_dir": .*', b"", path.read_bytes()) for path in paths}


def assert_same_models(directory, expected_directory):
    actual, expected = models(directory), models(expected_directory)
    assert list(actual) == list(expected)
    assert [name for name in expected if actual[name] != expected[name]] == []
    weights = [content for name, content in expected.items() if name.endswith("model/model.safetensors")]
    assert len(set(weights)) == len(weights) > 1
    assert (directory / "checkpoints/last").readlink() == (expected_directory / "checkpoints/last").readlink()


def train_config(directory):
    return json.loads((directory / "checkpoints/last/pretrained_model/train_config.json").read_text())
