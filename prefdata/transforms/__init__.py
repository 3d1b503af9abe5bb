"""Each step of a pipeline, as a plain function from table to table.

They take and return tables in the layout of `Pairs.collect()`, and log what they drop.
"""

from prefdata.transforms import augment_lift, augment_rcbt, balancing, cleaning, cutting, splitting
from prefdata.transforms.standalone import standalone, tokenize

clean = standalone(cleaning.clean)
dedup = standalone(cleaning.dedup)
split = standalone(splitting.split)
balance = standalone(balancing.balance)
rcbt = standalone(augment_rcbt.rcbt)
lift = standalone(augment_lift.lift)
poet = standalone(cutting.poet)
limit_length = standalone(cutting.limit_length)

__all__ = ["balance", "clean", "dedup", "lift", "limit_length", "poet", "rcbt", "split", "tokenize"]
