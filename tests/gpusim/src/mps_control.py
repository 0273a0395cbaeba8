"""A stand-in for nvidia-cuda-mps-control. The daemon only stays alive: its state is files in the pipe folder."""

import os
import sys
import time

machine, folder = sys.argv[1], os.environ["CUDA_MPS_PIPE_DIRECTORY"]
pid_file = f"{folder}/nvidia-cuda-mps-control.pid"


def write(path, text="", mode="w"):
    with open(path, mode) as file:
        file.write(text)


def note(text):
    write(f"{machine}/events", f"{os.getpid()} mps {text}\n", "a")


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


def clients():
    pids = [name.removeprefix("client-") for name in os.listdir(folder) if name.startswith("client-")]
    return list(filter(is_alive, pids))


def serve():
    if pid := os.fork():
        write(pid_file, f"{pid}\n")
        return note(f"start {pid} {os.environ.get('CUDA_VISIBLE_DEVICES')}")
    os.setsid()
    os.closerange(0, 3)
    while os.path.isdir(folder) and (not os.path.exists(f"{folder}/quit") or clients()):
        time.sleep(0.02)
    os._exit(0)


def answer(daemon, command):
    match command.split():
        case ["get_server_list"]:
            print(daemon)
        case ["get_client_list", server] if server == daemon:
            print(*clients(), sep="\n")
        case ["terminate_client", server, pid] if server == daemon and pid in clients():
            if os.path.exists(f"{machine}/mps-refuses"):
                return print("Permission denied")
            write(f"{machine}/terminated-{pid}")
            note(f"terminate {pid}")
            print(0)
        case ["quit"]:
            write(f"{folder}/quit")
            note("quit")
        case _:
            print("Invalid command")


def main():
    if sys.argv[2:] == ["-d"]:
        return serve()
    daemon = ""
    if os.path.exists(pid_file):
        with open(pid_file) as file:
            daemon = file.read().strip()
    if not daemon or not is_alive(daemon):
        sys.exit("Cannot find MPS control daemon process")
    while os.path.exists(f"{machine}/mps-hangs"):
        time.sleep(0.05)
    for command in sys.stdin:
        answer(daemon, command)


main()
