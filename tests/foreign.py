"""Networks as a user would write them, with nothing of ours in them."""

import flax.linen as nn
import jax.numpy as jnp


class Block(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, train):
        y = nn.BatchNorm(not train, momentum=0.8)(nn.Conv(self.width, (3, 3))(x))
        return x + nn.Conv(x.shape[-1], (1, 1))(nn.tanh(y))


class Convs(nn.Module):
    widths: list  # Which leaves it without a hash.
    remat: bool = False

    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(6, (3, 3), 2, name="stem")(x)
        block = nn.remat(Block, static_argnums=(2,)) if self.remat else Block
        for number, width in enumerate(self.widths):
            x = block(width, name=f"block{number}")(x, train)
        return nn.Dropout(0.2, deterministic=not train)(x)


class MixerBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        x += nn.Dense(x.shape[1])(nn.LayerNorm()(x).swapaxes(1, 2)).swapaxes(1, 2)
        return x + nn.Dense(x.shape[2])(nn.gelu(x))


class Mixer(nn.Module):
    def setup(self):
        self.embed, self.blocks = nn.Dense(5), [MixerBlock(), MixerBlock()]

    def __call__(self, x):
        x = self.embed(x.reshape(len(x), x.shape[1], -1))
        for block in self.blocks:
            x = block(x)
        return jnp.tanh(x)


class Classifier(nn.Module):
    width: int = 16
    dropout: float = 0.2
    classes: int = 10

    @nn.compact
    def __call__(self, x, train):
        x = nn.tanh(nn.Conv(self.width, (3, 3))(x))
        x = nn.tanh(nn.Conv(4, (3, 3), 2)(x)).reshape(len(x), -1)
        return nn.Dense(self.classes)(nn.Dropout(self.dropout, deterministic=not train)(x))
