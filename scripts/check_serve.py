"""Check `peft serve` with the official `openai` client, which is installed under ~/.cache/peft on first use.

Many clients at once, of which some leave early, must get the answers that they get alone. Then the server's
memory must stay flat over many more requests.
"""

import argparse
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lib.servers import peft_server
from lib.toolbox import enter_environment

PACKAGES = ["openai==3.76.1"]
KEY = "sesame"
CLIENTS = 64
# After the first fifth of the requests, resident memory may grow by this share.
MOST_GROWTH = 0.03
DRINKS = ["teas", "lattes", "lemonades", "mochas", "hot chocolates"]


def resident_megabytes(pid: int) -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def require(holds: bool, what: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {what}")
    print(f"ok: {what}", flush=True)


class Clients:
    def __init__(self, client: Any, tokens: int) -> None:
        self.client = client
        self.models = [model.id for model in client.models.list()]
        self.tokens = tokens

    def request(self, number: int) -> dict[str, Any]:
        """Requests differ in their model, their prompt's length and their sampling."""
        order = f"{number} {DRINKS[number % len(DRINKS)]}" + ", please" * (number % 4)
        return {
            "model": self.models[number % len(self.models)],
            "messages": [{"role": "user", "content": order}],
            "max_tokens": self.tokens,
            "temperature": number % 3,
            "seed": number,
        }

    def whole(self, number: int) -> str:
        return str(self.client.chat.completions.create(**self.request(number)).choices[0].message.content)

    def streamed(self, number: int, leaves: bool) -> str:
        text = ""
        with self.client.chat.completions.create(**self.request(number), stream=True) as stream:
            for chunk in stream:
                text += chunk.choices[0].delta.content or ""
                if leaves and text:
                    break
        return text

    def mixed(self, number: int) -> str:
        """Of four clients, one asks for a whole answer, two stream, and one leaves its stream."""
        return self.whole(number) if number % 4 == 0 else self.streamed(number, leaves=number % 4 == 3)


def check_the_client(clients: Clients) -> None:
    import openai

    chat = clients.client.chat.completions
    request = clients.request(0)
    whole = chat.create(**request)
    # This validates the reply against the client's own types.
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    with chat.stream(**request, stream_options={"include_usage": True}) as stream:
        last = stream.until_done().current_completion_snapshot
    text = whole.choices[0].message.content
    require(len(text) > 2 and last.choices[0].message.content == text, "a stream adds up to the whole answer")
    require(last.usage == whole.usage and whole.usage.completion_tokens > 0, "and has its usage")
    stopped = chat.create(**request, stop=text[2]).choices[0]
    require(
        [stopped.message.content, stopped.finish_reason] == [text.split(text[2])[0], "stop"],
        "a stop string ends it",
    )

    plain = {"model": request["model"], "prompt": "One, two,", "max_tokens": 4, "seed": 1}
    completion = clients.client.completions.create(**plain)
    openai.types.Completion.model_validate(completion.to_dict())
    pieces = [chunk.choices[0].text for chunk in clients.client.completions.create(**plain, stream=True)]
    require("".join(pieces) == completion.choices[0].text, "a completion streams")

    refused: list[tuple[Any, dict[str, Any], type]] = [
        (clients.client, {"logprobs": True}, openai.BadRequestError),
        (clients.client, {"model": "no/such"}, openai.NotFoundError),
        (clients.client.with_options(api_key="wrong"), {}, openai.AuthenticationError),
    ]
    for client, change, wanted in refused:
        try:
            client.chat.completions.create(**request | change)
            raised = None
        except openai.APIStatusError as error:
            raised = type(error)
        require(raised is wanted, f"the client raises {wanted.__name__}")


def check_company(clients: Clients, pool: ThreadPoolExecutor) -> None:
    alone = [clients.whole(number) for number in range(CLIENTS)]
    together = list(pool.map(clients.mixed, range(CLIENTS)))
    require(len(set(alone)) > 3, "the answers differ, so that a mix-up would show")
    for number in range(3, CLIENTS, 4):
        alone[number] = alone[number][: max(len(together[number]), 1)]
    require(together == alone, f"{CLIENTS} clients at once get the answers that they get alone")


def check_memory(clients: Clients, pool: ThreadPoolExecutor, pid: int, requests: int) -> None:
    sizes = []
    for fifth in range(5):
        list(pool.map(clients.mixed, range(fifth * requests // 5, (fifth + 1) * requests // 5)))
        sizes.append(resident_megabytes(pid))
    shown = ", ".join(f"{size:.0f}" for size in sizes)
    require(
        max(sizes) <= (1 + MOST_GROWTH) * sizes[0], f"memory is flat over {requests} requests: {shown} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", help="runs or checkpoints of one base")
    parser.add_argument("--peft", default="target/release/peft")
    parser.add_argument("--tokens", type=int, default=16, help="the most of an answer")
    parser.add_argument("--requests", type=int, default=1000, help="for the check of memory; 0 leaves it out")
    parser.add_argument("--install", action="store_true", help="only install the client")
    args = parser.parse_args()
    enter_environment("openai", PACKAGES)
    if args.install:
        return
    import openai

    with peft_server(args.peft, args.folders, KEY) as (server, pid), ThreadPoolExecutor(CLIENTS) as pool:
        url = f"http://{server.address}/v1"
        direct = openai.DefaultHttpxClient(trust_env=False)
        clients = Clients(
            openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, http_client=direct), args.tokens
        )
        check_the_client(clients)
        check_company(clients, pool)
        if args.requests:
            check_memory(clients, pool, pid, args.requests)


if __name__ == "__main__":
    main()
