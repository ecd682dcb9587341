"""Apache Kafka's own jars, fetched once from Maven Central. `python -m infra.local.jars` fetches them ahead of time."""

import fcntl
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from runbreaker.schemas.errors import SetupError

KAFKA_VERSION = "4.4.0"
LEAST_JAVA = 17
CACHE = Path(__file__).resolve().parents[2] / ".cache"

_INSTALL = """Install Java {java} or later and Maven, then try again:
  Debian, Ubuntu:  sudo apt-get install -y openjdk-17-jre-headless maven
  Fedora:          sudo dnf install -y java-21-openjdk-headless maven
  macOS:           brew install openjdk maven"""

_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>runbreaker</groupId>
  <artifactId>local-kafka</artifactId>
  <version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{KAFKA_VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
"""


def _program(name: str) -> str:
    path = shutil.which(name)
    if path is None:
        raise SetupError(f"The local Kafka needs `{name}`, which is not on PATH. {_INSTALL.format(java=LEAST_JAVA)}")
    return path


@cache
def java() -> str:
    """The path of a Java that can run the broker."""
    path = _program("java")
    banner = subprocess.run([path, "-version"], capture_output=True, text=True, check=False).stderr
    version = re.search(r'version "(\d+)', banner)
    if version is None or int(version[1]) < LEAST_JAVA:
        raise SetupError(f"{path} cannot run Kafka {KAFKA_VERSION}. {_INSTALL.format(java=LEAST_JAVA)}")
    return path


def class_path() -> str:
    folder = CACHE / f"kafka-{KAFKA_VERSION}"
    CACHE.mkdir(exist_ok=True)
    with (CACHE / "kafka.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            _fetch(folder)
    return f"{folder}/*"


def _fetch(folder: Path) -> None:
    maven = _program("mvn")
    print(f"Fetching Apache Kafka {KAFKA_VERSION} into {folder} (once, about 45 MB)", file=sys.stderr, flush=True)
    partial = folder.with_name(f"{folder.name}.partial")
    partial.mkdir(exist_ok=True)
    (partial / "pom.xml").write_text(_POM)
    goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
    command = [maven, "--quiet", "--batch-mode", goal, f"-DoutputDirectory={partial}"]
    done = subprocess.run(command, cwd=partial, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SetupError(f"Maven could not fetch Kafka {KAFKA_VERSION}:\n{(done.stdout + done.stderr)[-2000:]}")
    partial.rename(folder)


if __name__ == "__main__":
    try:
        java()
        class_path()
    except SetupError as error:
        sys.exit(str(error))
