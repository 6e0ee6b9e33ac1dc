<?xml version="1.0" encoding="UTF-8"?>
<!-- TorchServe's warnings and its workers' output. At INFO it writes several lines for each call. -->
<Configuration status="error">
  <Appenders>
    <RollingFile name="file" fileName="logs/torchserve.log" filePattern="logs/torchserve.%i.log">
      <PatternLayout pattern="%d{ISO8601} %p %c{1} %m%n"/>
      <SizeBasedTriggeringPolicy size="10 MB"/>
      <DefaultRolloverStrategy max="3"/>
    </RollingFile>
  </Appenders>
  <Loggers>
    <Logger name="MODEL_LOG" level="info"/>
    <Root level="warn">
      <AppenderRef ref="file"/>
    </Root>
  </Loggers>
</Configuration>
