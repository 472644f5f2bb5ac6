import asyncio

import pytest

import rollstore
from tests.support.helpers import numbered, numbers


async def until_waiting(buffer, count=1):
    while len(buffer._handle.engine.replica.changes.waiters) < count:
        await asyncio.sleep(0.001)


@pytest.fixture
def run(storage):
    def run(test, **settings):
        async def main():
            async with asyncio.timeout(120), rollstore.open_async(storage, **settings) as buffer:
                await test(buffer)

        asyncio.run(main())

    return run


def test_async_buffer_has_the_methods_of_buffer():
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert public(rollstore.AsyncBuffer) == public(rollstore.Buffer) | {"size"}


def test_await_and_async_with_both_work(run):
    async def test(buffer):
        async with buffer.writer() as writer:
            await writer.write(numbered(0, 1))
        writer = await buffer.writer()
        await writer.write({"n": 2})
        await writer.close()
        assert [numbers(batch) async for batch in buffer.scan(2)] == [[0, 1], [2]]
        async with buffer.lease(1) as lease:
            assert numbers(lease.batch) == [0]
        await buffer.ack(await buffer.lease(1), await asyncio.create_task(buffer.lease(1)))
        assert await buffer.size() == 0

    run(test)


def test_write_to_a_full_queue_lets_other_coroutines_run(every_storage):
    async def main():
        async with await rollstore.open_async(every_storage, capacity=1) as buffer:
            await buffer.write({"n": 0})
            blocked = asyncio.create_task(buffer.write({"n": 1}))
            await until_waiting(buffer)
            assert numbers(await buffer.take(1)) == [0]
            assert (await blocked).tolist() == [1]

    asyncio.run(main())


def test_many_waiting_coroutines_hold_no_threads(run):
    async def test(buffer):
        readers = [asyncio.create_task(buffer.take(1)) for _ in range(60)]
        await until_waiting(buffer, 60)
        await buffer.write(numbered(*range(60)))
        assert sorted(numbers(batch)[0] for batch in await asyncio.gather(*readers)) == list(range(60))

    run(test)


def test_cancelled_write_stores_nothing(run):
    async def test(buffer):
        await buffer.write({"n": 0})
        blocked = asyncio.create_task(buffer.write({"n": 1}))
        await until_waiting(buffer)
        blocked.cancel()
        await asyncio.wait([blocked])
        await buffer.take(1)
        assert await buffer.size() == 0

    run(test, capacity=1)


def test_read_cancelled_at_any_moment_takes_nothing(run):
    async def test(buffer):
        seen = []
        for number in range(80):
            reader = asyncio.create_task(buffer.take(1))
            await buffer.write({"n": number})
            for _ in range(number % 8):
                await asyncio.sleep(0.0002 * (number // 40))
            reader.cancel()
            await asyncio.wait([reader])
            batch = await buffer.take(1, timeout=0) if reader.cancelled() else reader.result()
            seen += zip(numbers(batch), batch.uses, strict=True)
        assert seen == [(number, 1) for number in range(80)]

    run(test)


def test_cancellation_in_the_block_is_not_a_failed_delivery(run):
    async def test(buffer):
        await buffer.write({"n": 0})
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as limit, buffer.lease(1):
                limit.reschedule(0)
                await asyncio.sleep(60)
        assert numbers(await buffer.take(1, timeout=0)) == [0]

    run(test, max_deliveries=1)


def test_async_writer_flushes_by_age(run):
    async def test(buffer):
        async with buffer.writer(max_age=0.01) as writer:
            await writer.write({"n": 0})
            assert numbers(await buffer.take(1)) == [0]

    run(test)
