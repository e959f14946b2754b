import asyncio
from contextlib import suppress

import agents
import shop
from agents import Agent, Runner, function_tool
from shop import INSTRUCTIONS, QUESTION, audit, record

agents.set_tracing_disabled(True)


def refunds(*tools, **options):
    return Agent("Refunds", instructions=INSTRUCTIONS, model="gpt-4o", tools=list(tools), **options)


@agents.input_guardrail(run_in_parallel=False)
def on_topic(context, agent, text):
    return agents.GuardrailFunctionOutput("off topic", tripwire_triggered=True)


async def main():
    tools = [function_tool(shop.search_policy), function_tool(shop.lookup_order)]
    earlier = await Runner.run(refunds(*tools), "Hello")
    history = [*earlier.to_input_list(), {"role": "user", "content": QUESTION}]
    record("agents", await Runner.run(refunds(*tools), history))

    streamed = Runner.run_streamed(refunds(*tools), QUESTION)
    async for _ in streamed.stream_events():
        pass
    record("agents stream", streamed)

    expert = Agent("Expert", model="gpt-4o").as_tool("ask_expert", "Ask about the policy.")
    triage = Agent("Triage", instructions="Route.", model="gpt-4o-mini", handoffs=[refunds(expert)])
    record("agents handoff", await Runner.run(triage, QUESTION))

    failing = function_tool(shop.broken_lookup, name_override="lookup_order")
    record("agents tool error", await Runner.run(refunds(failing), QUESTION))
    record("agents structured", await Runner.run(refunds(output_type=shop.Verdict), QUESTION))

    careful = refunds(function_tool(shop.lookup_order, needs_approval=True))
    paused = await Runner.run(careful, QUESTION)
    record("agents paused", paused)
    state = paused.to_state()
    state.approve(paused.interruptions[0])
    record("agents resumed", await Runner.run(careful, state))

    with suppress(agents.InputGuardrailTripwireTriggered):
        async with audit.run("shop", "Shop", QUESTION, event_id="agents blocked") as run:
            run.result = await Runner.run(refunds(input_guardrails=[on_topic]), QUESTION)
    with suppress(agents.MaxTurnsExceeded):
        async with audit.run("shop", "Shop", QUESTION, event_id="agents out of turns") as run:
            run.result = await Runner.run(refunds(*tools), QUESTION, max_turns=1)


asyncio.run(main())
