"""Several processes with a model each, behind one port.

    with Supervisor(plan_instances(arguments, "auto", name="smol"), log=print) as supervisor:
        app = create_front(supervisor, Access(), log=print)  # ASGI, like the application of a single server

`Supervisor` keeps the processes running, from threads of its own. The front applies the guards, has a
`Router` choose an instance for each request, and runs an `Exchange` with it over a private socket.
"""

from corewise._server.replicas.front import create_front
from corewise._server.replicas.supervisor import Supervisor, plan_instances

__all__ = ["Supervisor", "create_front", "plan_instances"]
