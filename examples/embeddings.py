"""Word embeddings from the source of Python's standard library, with row-sparse and dense Adam.

Each word learns to pick its neighbour in the text out of random words (skip-gram). The two runs
share the model, the optimizer and the batches. They differ in the function that takes gradients.
"""

import argparse
import functools
import re
import sysconfig
import time
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import gradtx

WIDTH, WINDOW, BATCH, DECOYS = 128, 4, 1024, 63


def read_corpus(max_files):
    """The vocabulary, and the word numbers of the training files and of the held-out files."""
    root = Path(sysconfig.get_path("stdlib"))
    others = {"site-packages", "dist-packages", "test", "encodings"}
    files = [p for p in sorted(root.rglob("*.py")) if not others & set(p.relative_to(root).parts)]
    texts = [p.read_text("utf-8", "ignore").lower() for p in files[:max_files]]
    words = [re.findall(r"\b[a-z_]\w+", text) for text in texts]
    held_out = [word for file in words[::10] for word in file]
    train = [word for i, file in enumerate(words) if i % 10 for word in file]
    vocabulary = [word for word, _ in Counter(train).most_common()]
    number = {word: i for i, word in enumerate(vocabulary)}
    train, held_out = ([number[w] for w in text if w in number] for text in (train, held_out))
    return vocabulary, np.array(train, np.int32), np.array(held_out, np.int32)


def batch(text, seed):
    """Words, a neighbour of each, and decoys. Decoys are as common as neighbours are."""
    rng = np.random.default_rng(seed)
    at = rng.integers(WINDOW, len(text) - WINDOW, BATCH)
    offset = rng.integers(1, WINDOW + 1, BATCH) * rng.choice([-1, 1], BATCH)
    return text[at], text[at + offset], rng.choice(text, DECOYS)


def loss_and_accuracy(params, words, neighbours, decoys):
    vectors = params["words"][words]
    right = jnp.sum(vectors * params["contexts"][neighbours], axis=1, keepdims=True)
    wrong = vectors @ params["contexts"][decoys].T
    wrong = jnp.where(decoys == neighbours[:, None], -jnp.inf, wrong)
    scores = jnp.concatenate([right, wrong], axis=1)
    return -jax.nn.log_softmax(scores)[:, 0].mean(), jnp.mean(right[:, 0] > wrong.max(axis=1))


def fit(value_and_grad, params, text, steps):
    """The trained parameters, and the seconds per step after the first, which compiles."""
    tx = gradtx.adam(gradtx.warmup_cosine_decay_schedule(0.0, 1e-2, steps // 20, steps))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train_step(params, state, batch):
        _, grads = value_and_grad(params, *batch)
        return tx.step(grads, state, params)

    params = jax.tree.map(jnp.array, params)
    params, state = jax.block_until_ready(train_step(params, tx.init(params), batch(text, 0)))
    start = time.perf_counter()
    for step in range(1, steps):
        params, state = train_step(params, state, batch(text, step))
    return jax.block_until_ready(params), (time.perf_counter() - start) / (steps - 1)


def quality(params, text):
    evaluate = jax.jit(loss_and_accuracy)
    loss, accuracy = np.mean([evaluate(params, *batch(text, seed)) for seed in range(100)], axis=0)
    return f"held-out loss {loss:.4f}, accuracy {accuracy:.1%}"


def nearest(table, vocabulary, word):
    common = np.asarray(table[:3000])
    common = common / np.linalg.norm(common, axis=1, keepdims=True)
    order = np.argsort(-common @ np.asarray(table[vocabulary.index(word)]))
    return ", ".join([vocabulary[i] for i in order if vocabulary[i] != word][:6])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few files, for a few seconds")
args = parser.parse_args()
steps, max_files = (400, 150) if args.quick else (2000, None)

vocabulary, train, held_out = read_corpus(max_files)
print(f"{len(train):,} words of text, {len(vocabulary):,} rows in each of two tables")
rng = np.random.default_rng(0)
initial = {
    name: 0.01 * rng.standard_normal((len(vocabulary), WIDTH), np.float32)
    for name in ("words", "contexts")
}
print(f"untrained: {quality(jax.device_put(initial), held_out)}")

tables = gradtx.select("words", "contexts")
runs = {
    "dense": jax.value_and_grad(loss_and_accuracy, has_aux=True),
    "row-sparse": gradtx.value_and_row_grad(loss_and_accuracy, tables, has_aux=True),
}
for name, value_and_grad in runs.items():
    params, seconds = fit(value_and_grad, initial, train, steps)
    print(f"{name}: {quality(params, held_out)}, {seconds * 1e3:.2f} ms per step")

for word in ("file", "socket", "error"):
    print(f"Nearest to {word!r}: {nearest(params['words'], vocabulary, word)}")
