"""An agent that imports nothing of rollstream: it leases samples from the gateway until there are no more.

python agent.py [URL]
"""

import os
import sys
import uuid

import openai

URL = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8010"
# The client's own retries carry it over a gateway that is starting, restarting or has no sample yet.
gateway = openai.OpenAI(base_url=URL, api_key=os.environ.get("ROLLSTREAM_GATEWAY_KEY", "unused"), max_retries=10)


def play(sample: dict) -> float:
    client, task = gateway.with_options(base_url=sample["base_url"]), sample["task"]
    messages = task["messages"]
    first = client.chat.completions.create(model=sample["model"], messages=messages).choices[0].message
    messages += [first, {"role": "user", "content": "Now give the number alone."}]
    last = client.chat.completions.create(model=sample["model"], messages=messages).choices[0].message
    return float(task["reference"] in last.content)


while True:
    once = {"headers": {"Idempotency-Key": uuid.uuid4().hex}}
    try:
        sample = gateway.post("/samples", body={}, cast_to=object, options=once)
        reward = play(sample)
        gateway.post(sample["reward_url"], body={"reward": reward}, cast_to=object)
        print(f"task {sample['task']['id']}, sample {sample['sample']}: reward {reward}")
    except openai.APIStatusError as error:
        if error.code == "no_more_tasks":
            print("The run has no more samples. To play them again, start it with --fresh.", file=sys.stderr)
            break
        if error.code not in ("no_sample_yet", "sample_expired", "sample_cancelled"):
            raise
