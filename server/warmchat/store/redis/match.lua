-- Goes before each script that searches. A script stops soon, as Redis serves nobody else meanwhile.
local SCANNED_BYTES = 2e6 -- of text, with each byte counted once for each word

-- A bit for each of the words that the text has, or nil if it has none.
local function mask_of(text, words)
  local mask
  for index, word in ipairs(words) do
    if string.find(text, word, 1, true) then
      mask = (mask or 0) + 2 ^ (index - 1)
    end
  end
  return mask
end
