// Creates conversations and answers, and turns them into the messages that the model reads.

import { newId } from "./store.js";

const MAX_TITLE_CHARACTERS = 80;

/**
 * @param {Settings} settings
 * @returns {Conversation}
 */
export function newConversation(settings = { systemPrompt: "", temperature: null, refine: null }) {
  return { id: newId(), revision: 0, updatedMs: 0, settings: { ...settings }, turns: [] };
}

/**
 * @param {AnswerOptions} options
 * @returns {Answer}
 */
export function newAnswer(options) {
  return {
    options,
    text: "",
    reasoning: "",
    ending: "interrupted",
    error: "",
    usage: null,
    firstTokenS: 0,
    lastTokenS: 0,
    tokensPerS: null,
  };
}

/**
 * Returns the options for a new answer: the conversation's settings or else the server's, and a new seed.
 * @param {Settings} settings
 * @param {ServerReport} report
 * @returns {AnswerOptions}
 */
export function answerOptions(settings, report) {
  return {
    systemPrompt: settings.systemPrompt,
    temperature: settings.temperature ?? report.temperature,
    refine: report.has_residuals ? effectiveRefine(settings.refine, report) : null,
    seed: Math.floor(Math.random() * 2 ** 31),
  };
}

/**
 * Returns the R that a setting stands for on this server. It may have been chosen when another model was served.
 * @param {number | null} refine
 * @param {ServerReport} report
 */
export function effectiveRefine(refine, report) {
  return Math.min(refine ?? report.status.refine, report.status.max_refine);
}

/**
 * Returns the messages of some turns, with the chosen answer of each.
 *
 * A question that was refused is left out. Otherwise one that is too long would make every later request fail too.
 * @param {string} systemPrompt
 * @param {Turn[]} turns
 */
export function messagesOf(systemPrompt, turns) {
  const messages = systemPrompt.trim() ? [{ role: "system", content: systemPrompt }] : [];
  for (const turn of turns) {
    const answer = turn.answers[turn.chosen];
    if (answer.text || answer.ending !== "failed") {
      messages.push({ role: "user", content: turn.question });
    }
    if (answer.text) {
      messages.push({ role: "assistant", content: answer.text });
    }
  }
  return messages;
}

/** @param {Answer} answer */
export function isEmpty(answer) {
  return answer.text === "" && answer.reasoning === "";
}

/** @param {Conversation} conversation */
export function titleOf(conversation) {
  return conversation.turns[0].question.trim().slice(0, MAX_TITLE_CHARACTERS).toWellFormed();
}

/**
 * Returns a conversation as a file that `/load` reads in `rapidmoe chat`. Its `turns` have every answer, with figures.
 * @param {Conversation} conversation
 */
export function exported({ settings, turns }) {
  const content = { messages: messagesOf(settings.systemPrompt, turns), turns };
  return new Blob([JSON.stringify(content, null, 2)], { type: "application/json" });
}
