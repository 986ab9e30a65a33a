// The server's heartbeats keep this worker alive for as long as it holds a socket.
import { takeUpPage } from "./page";
import { Relay } from "./relay";
import { topicName } from "./stored";

// The click itself grants `activeTab`. Chrome's own open-on-click behaviour would not.
chrome.action.onClicked.addListener(({ id: tabId }) => {
  if (tabId === undefined) return;
  // Nothing is awaited first, as the panel opens only within the user's gesture.
  chrome.sidePanel.setOptions({ tabId, path: `panel.html?tab=${tabId}`, enabled: true });
  chrome.sidePanel.open({ tabId });
  takeUpPage(tabId);
});

chrome.runtime.onConnect.addListener((port) => new Relay(port).start());

chrome.tabs.onRemoved.addListener((tab) => chrome.storage.session.remove(topicName(tab)));
