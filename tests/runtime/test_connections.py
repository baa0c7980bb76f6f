import asyncio

import httpx

from orchestrator.runtime.concurrency import PausableTimeout
from orchestrator.runtime.connections import ConnectionPool


def test_an_episode_does_not_time_out_while_it_queues_for_a_connection():
    async def scenario():
        pool, timeout = ConnectionPool(1, httpx.AsyncClient), PausableTimeout(0.01)

        async def episode():
            async with timeout.running(), pool.connection() as client:
                return client

        async with pool.connection() as held:
            queued = asyncio.create_task(episode())
            await asyncio.sleep(0)
            await asyncio.sleep(0.05)
            assert not queued.done()
        assert await queued is held
        await pool.close()

    asyncio.run(scenario())
