import { Refusal, ask, inPlace, outcomeOf, token } from "./api.js";
import { showCaptures } from "./captures.js";
import { showControls } from "./controls.js";
import { $, badge } from "./dom.js";
import { showJobs } from "./jobs.js";

const POLL_MILLISECONDS = 1000;
const IDLE_POLLS = 15;

let listed = { state: "", pollsAgo: 0, isRecording: false };

async function refresh() {
  const state = await ask("state");
  $("#login").hidden = true;
  $("#panels").hidden = false;
  showJobs(state);
  showControls(state.jobs);
  // Listing reads every capture's journal, so it is done only when something may have changed.
  const summary = JSON.stringify(state.jobs.map((job) => [job.capture, job.enabled]));
  if (summary !== listed.state || listed.isRecording || ++listed.pollsAgo > IDLE_POLLS) {
    const { captures } = await ask("captures");
    listed = { state: summary, pollsAgo: 0, isRecording: captures.some((each) => each.status === "recording") };
    showCaptures(captures, state.jobs);
  }
}

function askForToken() {
  if (!$("#login").hidden) return;
  [$("#login").hidden, $("#panels").hidden] = [false, true];
  $("#login input").focus();
}

async function poll() {
  try {
    if (!document.hidden && $("#login").hidden) await refresh();
    $("#link").replaceChildren();
  } catch (error) {
    if (error instanceof Refusal) askForToken();
    else if ($("#link").textContent !== error.message) $("#link").replaceChildren(badge(error.message, "bad"));
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

$("#login form").addEventListener("submit", (event) => {
  event.preventDefault();
  token.set(event.target.token.value.replace(/[^!-~]/g, ""));
  inPlace(outcomeOf("#login"), refresh);
});

// Asking without it would only leave a refusal in the controller's log.
if (document.documentElement.hasAttribute("data-has-token") && !token.get()) askForToken();
poll();
