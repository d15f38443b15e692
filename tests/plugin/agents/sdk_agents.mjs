// A two-step tool loop through a JavaScript SDK. Arguments: the SDK's name, the base URL, the model, and the key.
import { createDeepSeek } from "@ai-sdk/deepseek";
import { createOpenAI } from "@ai-sdk/openai";
import * as agents from "@openai/agents";
import { generateText, stepCountIs, streamText, tool } from "ai";
import OpenAI from "openai";
import { z } from "zod";

const [name, baseURL, model, apiKey] = process.argv.slice(2);
const prompt = "What is the weather in Oslo and in Rome?";
const description = "Gives a city's weather.";
const parameters = z.object({ city: z.string().regex(/\S/), days: z.number().int().min(1) });
const execute = async ({ city }) => `Sunny in ${city}.`;

async function openaiAgents() {
  agents.setTracingDisabled(true);
  agents.setDefaultOpenAIClient(new OpenAI({ baseURL, apiKey }));
  const tools = [agents.tool({ name: "weather", description, parameters, execute })];
  const agent = new agents.Agent({ name: "forecaster", instructions: "Be brief.", model, tools });
  const run = await agents.run(agent, prompt, { stream: true });
  for await (const text of run.toTextStream()) process.stdout.write(text);
  await run.completed;
}

async function vercel(call, provider, providerOptions) {
  const tools = { weather: tool({ description, inputSchema: parameters, execute }) };
  const options = { model: provider({ baseURL, apiKey })(model), prompt, tools, providerOptions, maxRetries: 0 };
  const result = await call({ ...options, stopWhen: stepCountIs(3) });
  process.stdout.write(await result.text);
}

await {
  "openai-agents": openaiAgents,
  "vercel-openai": () => vercel(generateText, createOpenAI),
  "vercel-openai-streamed": () => vercel(streamText, createOpenAI),
  "vercel-openai-stateless": () => vercel(streamText, createOpenAI, { openai: { store: false } }),
  "vercel-deepseek": () => vercel(generateText, createDeepSeek),
  "vercel-deepseek-streamed": () => vercel(streamText, createDeepSeek),
}[name]();
