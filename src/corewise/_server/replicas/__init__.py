"""Several processes with a model each, behind one port: `serve --instances`, and Ray Serve's replica.

`supervisor` keeps the processes running. `front` applies the guards, `routing` chooses an instance for each
request, and `forwarding` sends it over the private socket of `link`. `relay` passes streams back, and
`listings` joins what the instances say of their models.
"""

from corewise._server.replicas.front import create_front, replicated_server
from corewise._server.replicas.supervisor import Supervisor, plan_instances

__all__ = ["Supervisor", "create_front", "plan_instances", "replicated_server"]
