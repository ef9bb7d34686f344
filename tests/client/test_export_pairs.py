"""Preference pairs: which conversations are paired, and that TRL trains on the file."""

import math
from collections import Counter

import pytest

import rollstream as rs
from rollstream.client.export.chats import pairs_of
from rollstream.client.export.groups import Omissions
from rollstream.client.export.rows import Selection, export
from rollstream.errors import InputError
from tests.support.command import read_jsonl

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


def group(*samples):
    """Build a group from samples, each a dict of rewards by conversation. `u1 a2` is a user's 1 and a reply of 2."""
    experiences = [
        rs.Experience(
            response_ids=[1],
            logprobs=[0],
            sample=index,
            reward=reward,
            messages=[{"role": ROLES[word[0]], "content": word[1:]} for word in words.split()],
        )
        for index, sample in enumerate(samples)
        for words, reward in sample.items()
    ]
    return rs.Group(batch_id="b", task=rs.Task(prompt="1"), experiences=experiences)


def paired(*samples, most=1, min_reward=None):
    """Return each pair as `prompt | chosen | rejected`, or the reason why there is none."""
    unpaired, found = Counter(), []
    for pair in pairs_of(group(*samples), most, min_reward, unpaired):
        chosen, rejected = pair.chosen.messages, pair.rejected.messages
        parts = (chosen[: pair.shared], chosen[pair.shared :], rejected[pair.shared :])
        found.append(" | ".join(" ".join(one["role"][0] + one["content"] for one in part) for part in parts))
    return found or " and ".join(unpaired.elements())


def test_the_widest_gaps_are_paired_and_no_sample_twice():
    samples = [{f"u1 a{name}": reward} for name, reward in zip("ABCDEF", (1, 3, 0, 2, None, math.nan), strict=True)]
    assert paired(*samples) == ["u1 | aB | aC"]
    assert paired(*samples, most=5) == ["u1 | aB | aC", "u1 | aD | aA"]
    assert paired(*samples, most=5, min_reward=3) == ["u1 | aB | aC"]
    assert paired(*samples, min_reward=4) == "below --min-reward"


def test_ties_and_missing_rewards_give_no_pair():
    assert paired({"u1 aA": 1}, {"u1 aB": 1}) == "with tied rewards"
    assert paired({"u1 aA": 1}, {"u1 aB": None}) == paired({"u1 aA": 1}) == "without two rewards for one prompt"


def test_episodes_are_paired_from_the_first_reply_in_which_they_differ():
    assert paired({"u1 aA t2 aB t3 aC": 1}, {"u1 aA t2 aD": 0}) == ["u1 aA t2 | aB t3 aC | aD"]
    # A sample with an experience for each turn is one conversation, and its reward is the sample's.
    assert paired({"u1 aA": 1, "u1 aA u2 aB": 0}, {"u1 aC": 0, "u1 aC u2 aD": 0.5}) == ["u1 | aA u2 aB | aC u2 aD"]
    for other in ("u1 aA t3 aC", "u1 aA t2 aB"):
        assert "do not first differ in a reply" in paired({"u1 aA t2 aB": 1}, {other: 0})
    assert paired({"u1 aA t2 aB": 2}, {"u1 aA t3 aC": 0}, {"u1 aD": 1}) == ["u1 | aA t2 aB | aD"]


def test_each_player_of_a_sample_is_paired_by_its_own_reward():
    games = ({"sX u1 aA": 1, "sO u1 aB": -1}, {"sX u1 aC": -1, "sO u1 aD": 1})
    assert paired(*games) == ["sX u1 | aA | aC", "sO u1 | aD | aB"]


def test_chats_and_pairs_are_not_written_together():
    with pytest.raises(InputError, match="give one"):
        Selection(chat=True, pairs=True)


@pytest.fixture
async def write_pairs(rig, tmp_path):
    started = await rig(engine={"args": {"replies": ["4", "5"]}}, reward="math")
    rows = [{"id": answer, "prompt": "sum?", "answer": answer, "label": "kept"} for answer in "456"]
    for row in (*rows, rows[0] | {"id": "again"}):
        await started.roll(rs.read_tasks([row], n=24))

    async def write(name, **selection):
        omitted, end = Omissions(), (await started.store.log.head()).position
        await export(started.history, end, tmp_path / name, Selection(pairs=True, **selection), omitted)
        assert omitted.unpaired == {"with tied rewards": 1}
        return tmp_path / name

    return write


async def test_a_run_exports_a_pair_for_each_group_that_has_one(write_pairs):
    first, *_ = rows = read_jsonl(await write_pairs("pairs.jsonl"))
    assert [(row["step"], row["chosen"][0]["content"]) for row in rows] == [(1, "4"), (2, "5"), (4, "4")]
    assert first["prompt"] == [{"role": "user", "content": "sum?"}]
    assert first["rejected"] == [{"role": "assistant", "content": "5"}]
    assert (first["chosen_reward"], first["rejected_reward"], first["source_label"]) == (1, 0, "kept")
    assert len(read_jsonl(await write_pairs("pairs.jsonl", unique=True))) == 2


@pytest.mark.system
@pytest.mark.parametrize("name", ["pairs.jsonl", "pairs.parquet"])
async def test_trl_trains_on_the_pairs(write_pairs, tiny_model, tmp_path, name):
    import datasets
    from trl import DPOConfig, DPOTrainer

    path = await write_pairs(name)
    read = datasets.Dataset.from_json if path.suffix == ".jsonl" else datasets.Dataset.from_parquet
    args = DPOConfig(str(tmp_path / "dpo"), max_steps=1, use_cpu=True, bf16=False, report_to="none", save_strategy="no")
    trainer = DPOTrainer(str(tiny_model), args=args, train_dataset=read(str(path), cache_dir=str(tmp_path / "cache")))
    decode, row = trainer.processing_class.decode, trainer.train_dataset[0]
    assert decode(row["prompt_ids"]).endswith("sum?<|im_end|>\n<|im_start|>assistant\n")
    assert (decode(row["chosen_ids"])[0], decode(row["rejected_ids"])[0]) == ("4", "5")
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=0.01)
