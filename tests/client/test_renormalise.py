"""`rs.sampler_logprobs`, against transformers' own logit warpers and on a run of the transformers engine."""

import numpy as np
import pytest

import rollstream as rs
from rollstream.errors import InputError

pytestmark = pytest.mark.slow

VOCABULARY, PROMPT = 40, 3
ALLOWED = list(range(0, VOCABULARY, 3))
TRUNCATIONS = [
    {"top_k": 4},
    {"top_k": 12, "temperature": 1.4},
    {"top_p": 0.9, "temperature": 0.7},
    {"min_p": 0.05},
    {"min_p": 0.01, "top_k": 15, "top_p": 0.95, "temperature": 1.2},
]
UNTRUNCATED = [{}, {"temperature": 0.5}, {"temperature": 0, "top_k": 3}]


def random_logits(*shape, seed=0):
    import torch

    return 2 * torch.randn(*shape, VOCABULARY, generator=torch.Generator().manual_seed(seed))


def distribution(logits, sampling, allowed=None):
    """Return the logprobs that a sampler draws from, by code that is not ours."""
    import torch
    import transformers as hf

    if allowed:
        logits = logits.masked_fill(~torch.isin(torch.arange(VOCABULARY), torch.tensor(allowed)), -torch.inf)
    if sampling.temperature:
        logits = hf.MinPLogitsWarper(sampling.min_p)(None, logits / sampling.temperature)
        logits = hf.TopPLogitsWarper(sampling.top_p)(None, hf.TopKLogitsWarper(sampling.top_k or 99)(None, logits))
    return logits.log_softmax(-1)


def drawn(logits, allowed=None, **settings):
    """Return the experience that a sampler makes from a sequence's logits, and its logprobs with their gradients."""
    import torch

    sampling = rs.Sampling(**settings)
    every = distribution(logits[PROMPT - 1 : -1], sampling, allowed)
    ids = torch.multinomial(every.exp(), 1, generator=torch.Generator().manual_seed(1))
    logprobs, arrays = every.gather(-1, ids)[:, 0], {}
    if sampling.top_logprobs:
        top = every.detach().topk(sampling.top_logprobs)
        arrays = {"top_ids": top.indices.where(top.values.isfinite(), 0).numpy(), "top_logprobs": top.values.numpy()}
    if allowed:
        arrays["constrained"] = np.ones(len(ids), np.bool_)
    fields = {"response_ids": ids[:, 0].numpy(), "logprobs": logprobs.detach().numpy(), "arrays": arrays}
    return rs.Experience(prompt_ids=[1] * PROMPT, sampling=sampling, **fields), logprobs


def gradient(logprobs, logits):
    import torch

    return torch.autograd.grad((logprobs * torch.linspace(-1, 2, len(logprobs))).sum(), logits)[0]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("k", [0, 1, 4, VOCABULARY])
def test_values_and_gradients_are_those_of_each_rows_own_distribution(k, packed, monkeypatch):
    import torch

    monkeypatch.setattr("rollstream.client.forward.renormalise._CHUNK_LOGITS", 37 * VOCABULARY)
    settings = [each | {"top_logprobs": k + row % 2 * (k < 9)} for row, each in enumerate(TRUNCATIONS)] + UNTRUNCATED
    logits = random_logits(len(settings), 30).requires_grad_()
    rows = [logits[row, : 30 - row] for row in range(len(settings))]
    experiences, expected = zip(*(drawn(row, **each) for row, each in zip(rows, settings, strict=True)), strict=True)
    batch = rs.collate(experiences, packed=packed)
    # Logits that predict no action token may be anything.
    given = torch.cat(rows)[None] if packed else logits
    given = given.where(batch["action_mask"].roll(-1, 1)[..., None], torch.nan)
    found = rs.sampler_logprobs(given, batch)
    torch.testing.assert_close(found, batch["logprobs"], atol=1e-5, rtol=0)
    found, expected = gradient(found[batch["action_mask"]], logits), gradient(torch.cat(expected), logits)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_p": 0.95}])
@pytest.mark.parametrize("k", [3, 20])
def test_under_a_constraint_the_ratio_is_1_and_the_gradient_is_exact_for_the_top_k(k, settings):
    import torch

    logits = random_logits(60).requires_grad_()
    experience, expected = drawn(logits, ALLOWED, top_logprobs=k, **settings)
    found = rs.sampler_logprobs(logits[None], rs.collate([experience]))[0, PROMPT:]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    found, expected = (gradient(each, logits)[PROMPT - 1 : -1] for each in (found, expected))
    top_ids = torch.tensor(experience.arrays["top_ids"])
    compared = top_ids if k < len(ALLOWED) else torch.arange(VOCABULARY).expand(len(found), -1)
    torch.testing.assert_close(found.gather(-1, compared), expected.gather(-1, compared), atol=1e-5, rtol=0)
    assert found.sum(-1).abs().max() < 1e-5
    forbidden = ~torch.isin(torch.arange(VOCABULARY), torch.tensor(ALLOWED))
    at = logits[PROMPT - 1 : -1]
    assert not found[forbidden & (at > at.gather(-1, top_ids).amin(-1, keepdim=True))].any()


def test_after_an_update_the_kept_tokens_are_still_the_samplers_if_the_top_k_cover_them():
    import torch

    experience, _ = drawn(random_logits(40), top_k=5, top_logprobs=5)
    later = random_logits(40, seed=2)
    at, ids = later[PROMPT - 1 : -1], torch.tensor(experience.response_ids).long()[:, None]
    expected = at.gather(-1, ids)[:, 0] - at.gather(-1, torch.tensor(experience.arrays["top_ids"])).logsumexp(-1)
    torch.testing.assert_close(rs.sampler_logprobs(later[None], rs.collate([experience]))[0, PROMPT:], expected)


def test_after_an_update_the_ratio_sees_mass_that_has_left_the_top_k():
    import torch

    logits = random_logits(60)
    experience, before = drawn(logits, top_p=0.99, top_logprobs=1)
    likeliest = torch.tensor(experience.response_ids == experience.arrays["top_ids"][:, 0])
    later = logits - (logits == logits.amax(-1, keepdim=True)) * 3.0
    after = rs.sampler_logprobs(later[None], rs.collate([experience]))[0, PROMPT:]
    assert likeliest.any() and (after < before - 0.1)[likeliest].all() and after.isfinite().all()


def test_the_image_token_is_left_out_and_a_batch_with_no_action_has_zero_gradients():
    import torch

    logits = random_logits(20).requires_grad_()
    experience, expected = drawn(logits.index_fill(-1, torch.tensor(7), -torch.inf))
    batch = rs.collate([experience])
    torch.testing.assert_close(rs.sampler_logprobs(logits[None], batch, image_token_id=7)[0, PROMPT:], expected)
    assert not torch.allclose(rs.sampler_logprobs(logits[None], batch)[0, PROMPT:], expected, atol=1e-3)
    padding = rs.MicroBatch([], False, experience).to_numpy()
    rs.sampler_logprobs(logits[None, :2], padding).sum().backward()
    assert not logits.grad.any()


def test_no_float32_copy_of_the_logits_is_kept_for_the_backward_pass():
    import torch

    logits, saved = random_logits(1, 200).bfloat16().requires_grad_(), []
    batch = rs.collate([drawn(logits[0].float(), top_p=0.9, top_logprobs=2)[0]])
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes) or tensor, lambda t: t):
        rs.sampler_logprobs(logits, batch)
    assert sum(saved) < 1.5 * logits.nbytes


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"allowed": ALLOWED}, "under a constraint without"),
        ({"repetition_penalty": 1.1, "top_logprobs": 5}, "repetition_penalty"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(settings, cause):
    logits = random_logits(2, 10)
    sound, refused = drawn(logits[0], top_k=3, top_logprobs=3)[0], drawn(logits[1], **settings)[0]
    for experiences in ([sound, refused], [refused, refused]):
        with pytest.raises(InputError, match=cause):
            rs.sampler_logprobs(logits, batch := rs.collate(experiences))
    with pytest.raises(InputError, match="shifts them itself"):
        rs.sampler_logprobs(logits[:, :-1], batch)
    batch["action_mask"][:] = False
    assert not rs.sampler_logprobs(logits, batch).any()


@pytest.mark.parametrize(("dtype", "mean_gap", "largest_gap"), [("float32", 1e-5, 1e-4), ("bfloat16", 0.02, 0.2)])
async def test_the_ratio_is_1_on_a_run_of_the_transformers_engine(toy_rig, tiny_model, dtype, mean_gap, largest_gap):
    from tests.support.tiny import load_tiny_model

    rig = await toy_rig(engine={"args": {"dtype": dtype}}, sampling={"max_tokens": 12, "top_logprobs": 6})
    settings = TRUNCATIONS + UNTRUNCATED
    await rig.roll([rs.Task(prompt="ab" * i, reference="", n=4, sampling=each) for i, each in enumerate(settings, 1)])
    batch = rs.collate(await rig.delivered(), version=0)
    logits = load_tiny_model(tiny_model, dtype)(batch["input_ids"], batch["attention_mask"]).logits
    gap = rs.mismatch(batch, rs.sampler_logprobs(logits, batch), on_policy=True)
    plain = (
        logits[:, :-1].float() / batch["temperature"].where(batch["temperature"] > 0, 1)[:, None, None]
    ).log_softmax(-1)
    control = rs.mismatch(batch, plain.gather(-1, batch["input_ids"][:, 1:, None])[..., 0])
    print(f"{dtype}: {gap}, and with the temperature alone {control}")
    assert gap["mismatch/tokens"] == len(settings) * 4 * 12
    assert gap["mismatch/abs_mean"] < mean_gap and gap["mismatch/abs_max"] < largest_gap
    assert control["mismatch/abs_mean"] > 0.2
    # `on_policy` marks only the tokens that need no more than their temperature.
    assert control["mismatch/on_policy_tokens"] == len(UNTRUNCATED) * 4 * 12 and not control["mismatch/warning"]
