"""The addresses that a run's teacher or judge has had, so that a job outlasts a server that comes back elsewhere."""

import json

from datamodules.client import Client
from recipes.runtime.run_folder import RunFolder
from recipes.runtime.terminal import say

SERVERS_FILE = "servers.json"


def follow_servers(folder: RunFolder, **clients: Client) -> None:
    """Let an unfinished run keep the replies that it got at other URLs. For a finished one, a new URL starts anew."""
    history = folder.read(SERVERS_FILE, json.loads) if (folder.path / SERVERS_FILE).is_file() else {}
    finished = (folder.path / "results.json").exists()
    for role, client in clients.items():
        urls = history.get(role, [])
        if finished and urls[-1:] != [client.url]:
            urls = []
        client.earlier_urls = [url for url in urls if url != client.url]
        history[role] = [*client.earlier_urls, client.url]
        if client.earlier_urls:
            earlier = ", ".join(client.earlier_urls)
            say(f"This run keeps the {role}'s replies from {earlier}. For another server's, use another --run_dir.")
    folder.write_json(SERVERS_FILE, history)
