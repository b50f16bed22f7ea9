# No key needed. The first answer is too slow for the rule lockouts-today, so each run pays for one repair.
models:
  provider: scripted
  replies:
    - output: { queue: access, hours: 48, subject: Password reset mail never arrives }
  rules:
    - contains: locked out gets an answer
      reply:
        output: { queue: access, hours: 4, subject: Password reset mail never arrives }
