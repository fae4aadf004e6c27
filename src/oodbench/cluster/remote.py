"""Workers of a Dask scheduler that someone else started."""

from collections.abc import Iterator
from contextlib import contextmanager

from distributed import Client, Security

from oodbench.cluster.dask_pool import DaskPool
from oodbench.cluster.description import Scheduler
from oodbench.util.errors import UserError


@contextmanager
def remote_pool(scheduler: Scheduler) -> Iterator[DaskPool]:
    security = None
    try:
        if scheduler.tls:
            security = Security(
                tls_ca_file=scheduler.ca_file,
                tls_client_cert=scheduler.cert,
                tls_client_key=scheduler.key,
                require_encryption=True,
            )
        client = Client(scheduler.address, security=security, set_as_default=False)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"The scheduler at {scheduler.address} cannot be reached, or refused the certificate: "
            f"{error.__cause__ or error}"
        ) from None
    with client:
        yield DaskPool(client)
