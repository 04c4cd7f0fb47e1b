"""A cluster from TF_CONFIG, as TensorFlow and Kubeflow write it."""

import dataclasses
import json
import re

from official.distribute.cluster import Cluster
from official.distribute.resolvers import host_list, values
from official.errors import UserError


def resolve(text: str) -> Cluster:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"TF_CONFIG is not valid JSON: {error}.") from None
    for field in ("cluster", "task"):
        if not isinstance(config, dict) or not isinstance(config.get(field), dict):
            raise UserError(f'TF_CONFIG needs an object under "{field}".')
    # Kubeflow writes an empty list for a kind of task that has no replicas.
    jobs = {job: addresses for job, addresses in config["cluster"].items() if addresses != []}
    task = config["task"]
    for job, addresses in jobs.items():
        if job not in ("chief", "master", "worker"):
            raise UserError(
                f'TF_CONFIG has cluster.{job}. Only "chief" or "master", and "worker" tasks run.'
            )
        if not isinstance(addresses, list):
            raise UserError(f"cluster.{job} in TF_CONFIG must be a list of host:port.")
    if jobs.get("chief") and jobs.get("master"):
        raise UserError("TF_CONFIG has both cluster.chief and cluster.master.", advice="Give one.")
    chief_job = "master" if jobs.get("master") else "chief"  # Kubeflow's TFJob allows either.
    chiefs = jobs.get(chief_job, [])
    if len(chiefs) > 1:
        raise UserError(
            f"cluster.{chief_job} in TF_CONFIG has {len(chiefs)} addresses.", advice="Give one."
        )
    job, index = task.get("type"), task.get("index")
    if not isinstance(job, str) or not jobs.get(job):
        raise UserError(
            f"task.type in TF_CONFIG is {values.quoted(job)}, but the cluster has {list(jobs)}."
        )
    if isinstance(index, str) and re.fullmatch(r"\d{1,18}", index):
        index = int(index)
    if type(index) is not int or not 0 <= index < len(jobs[job]):
        raise UserError(
            f"task.index in TF_CONFIG is {values.quoted(index)}, "
            f"but cluster.{job} has tasks 0 to {len(jobs[job]) - 1}."
        )
    position = index + (len(chiefs) if job == "worker" else 0)
    cluster = host_list.resolve(
        "TF_CONFIG", chiefs + jobs.get("worker", []), position, "task.index"
    )
    return dataclasses.replace(cluster, has_chief_task=bool(chiefs))
