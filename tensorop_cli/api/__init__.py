"""The ops as functions of arrays. Import them from `tensorop_cli`.

`__init__.pyi` spells their signatures out for editors and type checkers.
"""

from tensorop_cli.api.functions import function_for
from tensorop_cli.api.results import Gradients as Gradients
from tensorop_cli.api.results import Normalized as Normalized
from tensorop_cli.api.results import RmsGradients as RmsGradients
from tensorop_cli.api.results import RmsNormalized as RmsNormalized
from tensorop_cli.ops import OPS

layernorm = function_for(OPS["layernorm"])
rmsnorm = function_for(OPS["rmsnorm"])
groupnorm = function_for(OPS["groupnorm"])
layernorm_backward = function_for(OPS["layernorm-backward"])
rmsnorm_backward = function_for(OPS["rmsnorm-backward"])
groupnorm_backward = function_for(OPS["groupnorm-backward"])
norm = function_for(OPS["norm"])
broadcast = function_for(OPS["broadcast"])
reshape = function_for(OPS["reshape"])
permute = function_for(OPS["permute"])
