"""Runs an agent with one tool, at its framework's defaults: run_agent.py FRAMEWORK PROTOCOL URL [stream].

Prints the cities that the tool was called for, and the agent's answer, as JSON.
"""

import asyncio
import json
import os
import sys

import pydantic

QUESTION = "What is the weather in Paris?"
cities = []


class Weather(pydantic.BaseModel):
    is_sunny: bool


def get_weather(city: str) -> str:
    """Gives the current weather in a city."""
    cities.append(city)
    return "Sunny"


async def with_openai_agents(protocol, streams):
    import agents

    agents.set_tracing_disabled(True)
    agents.set_default_openai_api({"responses": "responses", "chat": "chat_completions"}[protocol])
    agent = agents.Agent(name="Forecaster", tools=[agents.function_tool(get_weather)], output_type=Weather)
    if not streams:
        return (await agents.Runner.run(agent, QUESTION)).final_output
    result = agents.Runner.run_streamed(agent, QUESTION)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def with_pydantic_ai(protocol, streams):
    import pydantic_ai

    provider = {"responses": "openai-responses", "chat": "openai-chat", "messages": "anthropic"}[protocol]
    agent = pydantic_ai.Agent(f"{provider}:any", tools=[get_weather], output_type=Weather)
    if not streams:
        return (await agent.run(QUESTION)).output
    async with agent.run_stream(QUESTION) as result:
        return await result.get_output()


if __name__ == "__main__":
    framework, protocol, url, *stream = sys.argv[1:]
    os.environ.update(OPENAI_BASE_URL=f"{url}/v1", OPENAI_API_KEY="x", ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY="x")
    run = {"openai-agents": with_openai_agents, "pydantic-ai": with_pydantic_ai}[framework]
    answer = asyncio.run(run(protocol, bool(stream)))
    print(json.dumps({"cities": cities, "answer": answer.model_dump()}))
