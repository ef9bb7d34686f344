"""Writes train.parquet and test.parquet in verl's layout: answer digits with digits, and letters with letters."""

import pyarrow as pa
import pyarrow.parquet as pq

ANSWERS = {"1111": "0123456789", "aaaa": "abcdefghij"}

for split, count in (("train", 60), ("test", 2)):
    prompts = list(ANSWERS) * (count // 2)
    rows = [
        {
            "data_source": "characters",
            "prompt": [{"role": "user", "content": prompt}],
            "reward_model": {"style": "rule", "ground_truth": ANSWERS[prompt]},
            "extra_info": {"split": split, "index": index},
        }
        for index, prompt in enumerate(prompts)
    ]
    pq.write_table(pa.Table.from_pylist(rows), f"{split}.parquet")
