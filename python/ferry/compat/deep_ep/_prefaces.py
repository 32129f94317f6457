"""How DeepEP's timeout lines begin. Log scanners match these, so they are kept to the letter.

python/binding/reporting.hpp says what the keys mean. A whole rank is missing, so its expert is given as 0.
"""

ELASTIC = {"host": "Dispatch CPU wait: ", "": "DeepEP NVLink barrier timeout: "}

BUFFER = {
    "host": "DeepEP error: CPU recv timeout: ",
    "host, nodes": "DeepEP error: timeout (dispatch CPU): ",
    "": "DeepEP timeout check failed: ",
    "barrier": "Warning: DeepEP timeout for barrier, rank {rank}, dst_rank {culprit}: ",
    **{
        f"slabs {call}": f"Warning: DeepEP timeout for {call} receive, rank {{rank}}, local_expert_idx 0, "
        "src_rank {culprit}: "
        for call in ("dispatch", "combine")
    },
    **{
        f"{call} {phase}": f"DeepEP timeout for {call.removeprefix('re')} {side}: "
        for call in ("dispatch", "redispatch", "combine")
        for phase, side in (("rows", "receivers"), ("credits", "senders"), ("pulls", "senders"))
    },
}
