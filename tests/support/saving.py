"""A run of jobs/puppet.py that saves, crashes and resumes, with one worker on each host."""

from .stage import Stage

BOTH = [0, 1]
CRASH = "os.kill(os.getpid(), signal.SIGKILL)"
SAVING = {"launch_checkpoint_dir": "out", "launch_resume_args": ["--from={checkpoint}"], "launch_max_restarts": 9}


class SavingJob(Stage):
    def __init__(self, lab, **variables):
        super().__init__(lab, **SAVING | variables)
        self.attempt = 0

    def launch(self, **variables):
        (self.folder / "events").unlink(missing_ok=True)
        self.start(len(self.lab.hosts), **variables)
        self.attempt = 0
        return self.next_attempt()

    def next_attempt(self):
        """The save that all ranks were told to resume from, and the files that each found."""
        self.attempt += 1
        starts = self.started(len(self.lab.hosts), self.attempt)
        for start in starts:
            path = start["env"]["MUSTER_CHECKPOINT"]
            assert start["args"] == ([f"--from={path}"] if path else [])
        (path,) = {start["env"]["MUSTER_CHECKPOINT"].partition(f"/{self.name}/")[2] for start in starts}
        return path, [start["found"] for start in starts]

    def crash(self, rank=1, code=CRASH):
        self.tell(rank, code)
        return self.next_attempt()

    def end(self):
        self.tell(range(len(self.lab.hosts)), "sys.exit(0)")
        return self.finish()

    def set_aside(self):
        found = (path for host in self.lab.hosts for path in self.workdir(host).glob("muster-set-aside/*/out/**/*"))
        return {str(path).partition("/out/")[2] for path in found if path.is_file()}

    def fetched(self, **variables):
        result = self.play("fetch", **variables)
        assert result.returncode == 0, result.stdout
        folder = self.output / "files/out"
        return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
