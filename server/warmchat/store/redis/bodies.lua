-- Returns the bodies of the first few messages that ARGV names. It stops soon, as Redis serves nobody else meanwhile.
local BYTES = 1e6
local bodies, read = {}, 0
for index, id in ipairs(ARGV) do
  bodies[index] = redis.call('HGET', KEYS[1], id)
  read = read + #(bodies[index] or '')
  if read >= BYTES then
    break
  end
end
return bodies
